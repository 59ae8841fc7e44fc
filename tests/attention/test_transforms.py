"""Attention under JAX's transforms and on meshes, and its memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdrop
from tests.attention.reference import (
    ON_GPU,
    TRITON,
    assert_close_in_norm,
    attend_reference,
    compute_output_and_gradients,
    make_qkv,
)
from tests.helpers import get_temp_size_in_bytes, make_data, make_key


def get_attention_and_reference(implementation):
    return functools.partial(jaxdrop.attention, implementation=implementation), attend_reference


@pytest.mark.parametrize(
    "axes",
    [(0, 0, 0, 0, 0, 0), (None, 0, None, None, None, None), (0, None, None, None, None, None),
     (None, None, None, None, 0, None), (None, None, None, None, None, 0)],
    ids=["all", "q", "key", "rate", "bias"],
)  # fmt: skip
def test_vmap_equals_a_loop(implementation, axes):
    stacked = [x.reshape(3, 2, *x.shape[1:]) for x in make_qkv(6, 40, heads=1)]
    stacked = (
        jax.random.split(make_key(), 3),
        *stacked,
        jnp.array([0, 0.2, 0.5]),
        make_data((3, 40, 40)),
    )
    arguments = [x if axis == 0 else x[1] for x, axis in zip(stacked, axes, strict=True)]

    def compute_passes(function, key, q, k, v, rate, bias):
        def attend(q, k, v, bias):
            return function(key, q, k, v, rate, bias=bias, key_value_seq_lengths=[40, 17])

        return compute_output_and_gradients(attend, q, k, v, bias)

    actual = jax.vmap(
        functools.partial(compute_passes, get_attention_and_reference(implementation)[0]), axes
    )(*arguments)
    for i in range(3):
        example = [x[i] if axis == 0 else x for x, axis in zip(arguments, axes, strict=True)]
        assert_close_in_norm([x[i] for x in actual], compute_passes(attend_reference, *example))


def test_grad_of_nested_vmaps_without_a_batch_axis(implementation):
    q, k, v = make_qkv(4, 40)
    keys = jax.random.split(make_key(), (2, 2))

    def attend_mapped(function, q, k, v):
        attend_one = lambda key, q: function(key, q[None], k[:1], v[:1], 0.3, is_causal=True)  # noqa: E731
        return jax.vmap(jax.vmap(attend_one))(keys, q.reshape(2, 2, *q.shape[1:]))

    assert_close_in_norm(
        *(
            compute_output_and_gradients(functools.partial(attend_mapped, f), q, k, v)
            for f in get_attention_and_reference(implementation)
        )
    )


def test_checkpoint_inside_scan(implementation):
    def apply_layers(function, q, k, v):
        @jax.checkpoint
        def apply_layer(q, key):
            return q + function(key, q, k, v, 0.3, is_causal=True), None

        return lax.scan(apply_layer, q, jax.random.split(make_key(), 2))[0]

    assert_close_in_norm(
        *(
            compute_output_and_gradients(functools.partial(apply_layers, f), *make_qkv())
            for f in get_attention_and_reference(implementation)
        )
    )


@pytest.mark.parametrize(
    ("implementation", "is_masked"),
    [
        ("xla", False),
        ("tiled", True),
        pytest.param("tiled", False, marks=pytest.mark.slow),
        pytest.param("triton", True, marks=pytest.mark.kernels),
    ],
    indirect=["implementation"],
)
def test_forward_mode_and_second_derivatives(implementation, is_masked):
    (q, k, v), mask = make_qkv(1, 130, heads=1), np.tri(130) > 0 if is_masked else None

    def compute_derivatives(function):
        def compute_loss(t):
            return jnp.sum(function(make_key(), q * t, k, v + t, 0.3, mask=mask) ** 2)

        with jaxdrop.forward_mode():
            first = jax.jit(jax.jacfwd(compute_loss))(0.5), jax.jit(jax.grad(compute_loss))(0.5)
        return (
            *first,
            jax.jit(jax.hessian(compute_loss))(0.5),
            jax.jit(jax.grad(jax.grad(compute_loss)))(0.5),
        )

    assert_close_in_norm(*map(compute_derivatives, get_attention_and_reference(implementation)))


def test_without_jit(implementation):
    functions = [
        functools.partial(f, make_key(), rate=0.3, is_causal=True)
        for f in get_attention_and_reference(implementation)
    ]
    with jax.disable_jit():
        actual = compute_output_and_gradients(functions[0], *make_qkv())
    assert_close_in_norm(actual, compute_output_and_gradients(functions[1], *make_qkv()))


def test_each_call_consumes_its_key():
    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(lambda k: [jaxdrop.attention(k, *make_qkv(), 0.3) for _ in range(2)])(make_key())


def test_no_generator_runs_without_dropout():
    def get_jaxpr_text(rate, **flags):
        return str(
            jax.make_jaxpr(lambda k: jaxdrop.attention(k, *make_qkv(), rate, **flags))(make_key())
        )

    assert "u32" in get_jaxpr_text(0.3)
    assert "u32" not in get_jaxpr_text(0.0) + get_jaxpr_text(0.3, deterministic=True)


def make_grad_fn(implementation, rate=0.1):
    def compute_loss(*arrays):
        output = jaxdrop.attention(
            make_key(), *arrays, rate, is_causal=True, implementation=implementation
        )
        return output.astype(np.float32).sum()

    return jax.grad(compute_loss, (0, 1, 2))


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("name", ["xla", None][: 1 + ON_GPU])
def test_memory_is_linear_in_the_length(name, rate):
    short, long = (
        get_temp_size_in_bytes(
            make_grad_fn(name, rate), *[jax.ShapeDtypeStruct((1, n, 4, 64), jnp.bfloat16)] * 3
        )
        for n in (2048, 16384)
    )
    assert long <= 10 * short


@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": 64},
        {"mask": np.tri(1024, dtype=bool) & ~np.tri(1024, k=-64, dtype=bool)},
        {"segment_ids": np.repeat([70, -3, 9000, 2], 256)},
        {"local_window_size": (0, 0), "query_offset": 1},
        # Rows 256 to 768 attend to tiles on both sides of the masked ones at 128 and 768.
        {"mask": np.kron(np.eye(8) + np.isin(range(8), (0, 7)), np.ones((128, 128))) > 0},
    ],
    ids=["window", "band", "segments", "offset", "multiple_ranges"],
)
@pytest.mark.parametrize("implementation", ["tiled", TRITON], indirect=True)
def test_fully_masked_tiles_are_skipped(implementation, options):
    q, k, v = make_qkv(1, 1024, heads=1)
    v = v.at[:, 128:192].set(jnp.nan).at[:, 832:896].set(jnp.nan)  # Unskipped tiles give NaN.
    attend = functools.partial(
        jaxdrop.attention, make_key(), rate=0.1, implementation=implementation
    )
    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    output, d_q, _, _ = jax.jit(
        lambda arrays: compute_output_and_gradients(
            functools.partial(attend, **options | arrays), q, k, v
        )
    )(arrays)
    assert np.isnan(output[:, 150]).all()
    assert np.isfinite(output[:, 384:640]).all() and np.isfinite(d_q[:, 384:640]).all()


def test_vmap_uses_the_same_memory_as_a_batch():
    def attend_batch(*arrays):
        return jaxdrop.attention(make_key(), *arrays, 0.1)

    def measure_memory(function):
        grad_fn = jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2))
        return get_temp_size_in_bytes(
            grad_fn, *[jax.ShapeDtypeStruct((32, 512, 8, 64), np.float32)] * 3
        )

    assert measure_memory(jax.vmap(attend_batch)) <= 1.2 * measure_memory(attend_batch)


def test_memory_is_bounded_for_many_short_sequences():
    x = jax.ShapeDtypeStruct((4096, 128, 16, 64), np.float32)
    assert (
        get_temp_size_in_bytes(make_grad_fn("xla"), x, x, x) <= 2.1 * x.size * 4
    )  # The output and its cotangent.


@pytest.mark.parametrize("shape", ["b, 700, 2, 16", "2, t, 2, 16", "b, t, h, 16"])
def test_evaluation_exports_with_symbolic_sizes(shape):
    def attend(function, q):
        mask = q[:, None, None, :, 0, 0] > -1
        return function(make_key(), q, q, q, 0.0, mask=mask, is_causal=True)

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    exported = jax.export.export(jax.jit(functools.partial(attend, jaxdrop.attention)))(symbolic)
    q = make_qkv(queries=700)[0]
    assert_close_in_norm(exported.call(q), attend(attend_reference, q))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_xla_backend_lowers_for_accelerators(platform):
    traced = jax.jit(make_grad_fn("xla")).trace(*make_qkv(queries=2000, dtype=jnp.bfloat16))
    assert "stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()
