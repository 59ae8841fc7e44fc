"""Everything under JAX's debugging and precision modes, and in a long eager loop."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdrop
from tests.attention.reference import make_qkv
from tests.helpers import assert_close, make_data, make_key, record_compilations
from tests.variants.cases import CASES, SHAPE

MODES = [
    jax.enable_x64,
    jax.debug_nans,
    jax.debug_infs,
    jax.check_tracer_leaks,
    jax.debug_key_reuse,
    jax.disable_jit,
]


def attention(key, x, rate, **flags):
    mask = np.tri(x.shape[1], k=-1, dtype=bool)  # The first row sees nothing.
    return (jaxdrop.attention(key, x, x, x, rate, mask=mask, precision="highest", **flags),)


CALLS = {case.name: case.call for case in CASES} | {
    "tokens": lambda key, x, rate, **flags: jaxdrop.token_dropout(key, x, 0.5),
    "attention": attention,
    "mc": lambda key, x, rate, **flags: jaxdrop.mc.classify(
        key, lambda k: jaxdrop.dropout(k, x, 0.3).output, 3, chunk_size=2
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("dropout", "mc") else pytest.param(name, marks=pytest.mark.slow)
        for name in CALLS
    ],
)
def test_no_jax_config_mode_changes_a_result_or_raises(name):
    def results():
        def loss(x, k, step):
            return jnp.sum(jnp.sin(CALLS[name](k, x, lambda step: 0.125 * step, step=step)[0]))

        function = jax.jit(jax.value_and_grad(loss))
        return [function(make_data(SHAPE), make_key(), np.float32(step)) for step in (0, 3)]

    expected = results()
    for mode in MODES:
        if (name, mode) != ("attention", jax.debug_infs):  # Hidden keys have a logit of -inf.
            with mode(True):
                assert_close(results(), expected, 1e-4)


@pytest.mark.lenient
def test_a_long_eager_loop_neither_compiles_nor_grows():
    schedule, x, arrays = (
        optax.linear_schedule(0.1, 0.5, 500),
        make_data((4, 9, 3)),
        make_qkv(queries=9),
    )
    layer = jaxdrop.nnx.DropBlock(schedule, block_size=2, rngs=nnx.Rngs(0))

    def run(steps):
        for step in steps:
            k = jax.random.fold_in(make_key(), step)
            jaxdrop.nnx.set_step(layer, step)
            jaxdrop.attention(k, *arrays, schedule, step=step)
            jax.grad(lambda x, k=k, step=step: jaxdrop.gaussian_dropout(k, x, step / 999)[0].sum())(
                layer(x)
            )
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    tracemalloc.start()
    try:
        memory, arrays_alive = run(range(1, 40))
        with record_compilations() as compiled_programs:
            later = run(range(40, 240))
    finally:
        tracemalloc.stop()
    assert not compiled_programs
    assert later[0] - memory < 50_000 and later[1] <= arrays_alive
