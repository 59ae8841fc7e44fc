"""`word_dropout`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxdrop
from tests import reference
from tests.helpers import (
    assert_same,
    find_collectives,
    make_cpu_mesh,
    make_key,
    record_compilations,
)

IDS = np.random.default_rng(0).integers(0, 9, (6, 20), np.int32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint32])
@pytest.mark.parametrize(("shared", "shape"), [((), (6, 20)), (-1, (6, 1))])
def test_output_and_mask_match_the_reference(dtype, shared, shape):
    ids, max_id = IDS.astype(dtype), np.iinfo(dtype).max
    output, mask = jaxdrop.word_dropout(
        make_key(), ids, 0.4, replacement=max_id, broadcast_dims=shared
    )
    assert_same(mask, reference.draw_reference_mask(make_key(), shape, 0.4))
    assert output.dtype == dtype
    assert_same(output, np.where(mask, ids, max_id))


@pytest.mark.parametrize("protect", [IDS == 0, np.arange(20) < 3, [[True]] * 3 + [[False]] * 3])
@pytest.mark.parametrize("rate", [0.0, 0.5, 1.0])
def test_protected_ids_are_not_replaced(protect, rate):
    k = make_key() if rate == 0.5 else None
    result = jaxdrop.word_dropout(k, IDS.tolist(), rate, replacement=-1, protect=protect)
    mask = reference.draw_reference_mask(make_key(), IDS.shape, rate) | protect
    assert_same(result, (np.where(mask, IDS, -1), mask))


def test_step_flag_and_replacement_may_be_traced():
    @jax.jit
    def run(step, flag, replacement):
        options = {"replacement": replacement, "deterministic": flag, "step": step}
        return jaxdrop.word_dropout(make_key(), IDS, lambda step: step / 4, **options).output

    row = np.arange(20, dtype=np.int32)
    run(1.0, False, row)
    with record_compilations() as events:
        results = [run(2.0, False, row), run(9.0, True, row), run(4.0, False, row)]
    assert not events
    dropped = np.where(reference.draw_reference_mask(make_key(), IDS.shape, 0.5), IDS, row)
    assert_same(results, [dropped, IDS, np.broadcast_to(row, IDS.shape)])


@pytest.mark.parametrize("rate", [-0.1, 1.5, np.nan])
def test_an_invalid_traced_rate_raises(rate):
    def run(rate):
        return jaxdrop.word_dropout(make_key(), IDS, rate, replacement=99).output

    mapped = jax.jit(jax.vmap(run))
    assert_same(mapped(np.float32([0.0, 0.5])), np.stack([IDS, run(0.5)]))
    for function, argument in [(jax.jit(run), rate), (mapped, np.float32([0.5, rate]))]:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="outside"):
            np.asarray(function(argument))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_traced_rate_check_needs_no_collective(kind):
    def run(rate, ids):
        return jaxdrop.word_dropout(make_key(), ids, rate, replacement=99).output

    ids = jax.device_put(IDS, NamedSharding(make_cpu_mesh(kind), P("a", "b")))
    compiled = jax.jit(run).lower(0.5, ids).compile()
    assert not find_collectives(compiled)
    assert_same(compiled(0.5, ids), run(0.5, IDS))


@pytest.mark.parametrize("rate", [0.0, 0.5, 1.0])
def test_static_rate_needs_no_callback_and_at_0_or_1_no_key(rate):
    @jax.jit
    def run(flag):
        k = make_key() if rate == 0.5 else None
        return jaxdrop.word_dropout(k, IDS, rate, replacement=99, deterministic=flag).output

    assert "callback" not in str(jax.make_jaxpr(run)(False))
    assert_same(
        [run(True), run(False)],
        [IDS, np.where(reference.draw_reference_mask(make_key(), IDS.shape, rate), IDS, 99)],
    )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharding_preserves_values_and_adds_no_collective(kind):
    def run(k, ids):
        return jaxdrop.word_dropout(k, ids, 0.5, replacement=99, protect=ids == 0)

    sharding = NamedSharding(make_cpu_mesh(kind), P("a", "b"))
    with jax.set_mesh(sharding.mesh):
        arguments = make_key(), jax.device_put(IDS, sharding)
        compiled = jax.jit(run).lower(*arguments).compile()
        result = compiled(*arguments)
    assert_same(result, run(make_key(), IDS))
    assert result.output.sharding.is_equivalent_to(sharding, 2) and not find_collectives(compiled)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"replacement": 256}, ValueError, "256, does not fit ids of type uint8"),
        ({"replacement": -1}, ValueError, "does not fit"),
        ({"replacement": jnp.array(300), "rate": 0.0}, ValueError, "does not fit"),
        ({"replacement": 1.0}, TypeError, "must be an integer"),
        ({"replacement": None}, TypeError, "must be an integer"),
        ({"replacement": [1, 2]}, ValueError, "replacement of shape"),
        ({"protect": [0, 1]}, TypeError, "jnp.isin"),
        ({"protect": np.ones(6, bool)}, ValueError, "protect of shape"),
        ({"ids": np.ones(3)}, TypeError, "must be integers"),
        ({"ids": np.array([2**40])}, ValueError, "would wrap"),
        ({"key": None}, TypeError, "training needs one"),
    ],
)
def test_invalid_arguments_raise(overrides, error, message):
    arguments = {"key": make_key(), "ids": IDS.astype(np.uint8), "rate": 0.5, "replacement": 0}
    with pytest.raises(error, match=message):
        jaxdrop.word_dropout(**arguments | overrides)


def test_traced_replacement_must_cast_safely_to_the_ids_dtype():
    with pytest.raises(TypeError, match="may not fit"):
        jax.jit(lambda r: jaxdrop.word_dropout(make_key(), np.uint8([1]), 0.5, replacement=r))(3)
