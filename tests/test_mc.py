"""Monte Carlo dropout."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxdrop
from jaxdrop import mc
from tests.helpers import (
    assert_close,
    get_temp_size_in_bytes,
    make_cpu_mesh,
    make_data,
    make_key,
    record_compilations,
    to_double_precision,
)


def draw_samples(fn, count):
    (base,) = jax.random.split(make_key(), 1)
    return jax.tree.map(
        lambda *xs: to_double_precision(np.stack(xs)),
        *(fn(jax.random.fold_in(base, i)) for i in range(count)),
    )


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_predict_equals_numpy_for_any_chunk_size_and_a_large_offset(chunk_size):
    def fn(k):
        noise, mask = jaxdrop.dropout(k, make_data((5,), jnp.bfloat16).astype(np.float32), 0.5)
        return {
            "offset": 1e6 + noise,
            "rest": (noise.astype(jnp.bfloat16), mask, jax.lax.complex(noise, -noise)),
        }

    expected = draw_samples(fn, 23)
    mean, variance = mc.predict(make_key(), fn, 23, chunk_size=chunk_size)
    assert_close(mean, jax.tree.map(lambda x: x.mean(0), expected))
    assert_close(variance, jax.tree.map(lambda x: x.var(0), expected), 1e-5)


def test_classify_equals_scipy_with_extreme_logits():
    def fn(k):
        logits = jaxdrop.dropout(k, make_data((4, 3)) * jnp.array([[1.0, 10, 1e4]]), 0.3).output
        return logits.at[0].set(-jnp.inf)

    probabilities = special.softmax(draw_samples(fn, 20), axis=1)
    entropy = stats.entropy(probabilities.mean(0))
    expected = (
        probabilities.mean(0),
        entropy,
        entropy - stats.entropy(probabilities, axis=1).mean(0),
    )
    assert_close(
        jax.jit(lambda k: mc.classify(k, fn, 20, axis=0, chunk_size=6))(make_key()), expected, 1e-5
    )


@pytest.mark.parametrize("count", [50, 999])
def test_a_second_eager_call_compiles_nothing_and_agrees_with_jit(count):
    def run(k):
        return mc.classify(k, lambda k: jaxdrop.dropout(k, x, 0.5).output, count)

    x, second = make_data((3, 4)), make_key(1)
    run(make_key())
    with record_compilations() as events:
        result = run(second)
    assert not events
    assert_close(result, jax.jit(run)(second), 1e-5)


def test_an_eager_call_with_very_many_chunks_compiles_one_loop():
    mc.predict(make_key(), jax.random.normal, 40_001, chunk_size=40_001)
    with record_compilations() as events:
        result = mc.predict(make_key(), jax.random.normal, 40_001, chunk_size=2)
    (base,) = jax.random.split(make_key(), 1)
    values = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(base, i)))(jnp.arange(40_001))
    assert len(events) == 1
    assert_close(
        result, (to_double_precision(values).mean(), to_double_precision(values).var()), 1e-4
    )


def test_memory_does_not_grow_with_the_samples():
    def measure_memory(count):
        return get_temp_size_in_bytes(
            lambda k: mc.predict(k, lambda k: jaxdrop.keep_mask(k, 10**4, 0.5), count), make_key()
        )

    assert measure_memory(16 * 10**5) <= measure_memory(64) + 1024


def test_progress_reports_each_chunk(capsys):
    chunk_sizes = []
    mc.predict(make_key(), jax.random.normal, 25, chunk_size=10, progress=chunk_sizes.append)
    jax.effects_barrier()
    assert sorted(chunk_sizes) == [7, 9, 9]
    mc.predict(make_key(), jax.random.normal, 25, progress=True)
    assert "25/25" in capsys.readouterr().err


def test_zero_samples_raises():
    with pytest.raises(ValueError, match="num_samples cannot be 0"):
        mc.predict(make_key(), jax.random.normal, 0)


def test_each_call_that_ignores_its_key_warns_at_the_callers_line():
    with warnings.catch_warnings(record=True) as events:
        warnings.filterwarnings("default", ".*does not depend on its key")
        for function in (mc.predict, mc.predict, mc.classify):
            function(make_key(), lambda k: jnp.ones(3), 4)
    assert [event.filename for event in events] == [__file__] * 3


@pytest.mark.parametrize("axis", [-1, 0])
def test_single_logit_is_binary_classification(axis):
    def fn(k):
        logits = 5 * jax.random.normal(k, (3,)) + jnp.array([0, 4, jnp.inf])
        return jnp.expand_dims(logits, axis)

    probabilities = special.expit(draw_samples(fn, 20))
    entropy = stats.bernoulli.entropy(probabilities.mean(0)).ravel()
    expected = (
        probabilities.mean(0),
        entropy,
        entropy - stats.bernoulli.entropy(probabilities).mean(0).ravel(),
    )
    assert_close(mc.classify(make_key(), fn, 20, axis=axis), expected, 1e-5)


@pytest.mark.parametrize("classes", [1, 3])
def test_mutual_information_gradient_is_accurate_at_large_logits(classes):
    noise = draw_samples(lambda k: jax.random.normal(k, (classes,)), 20)

    def compute_expected(scale):
        logits = scale * noise if classes > 1 else np.hstack([scale * noise, 0 * noise])
        probabilities = special.softmax(logits, axis=1)
        return stats.entropy(probabilities.mean(0)) - stats.entropy(probabilities, axis=1).mean()

    def compute_information(scale):
        return mc.classify(make_key(), lambda k: scale * jax.random.normal(k, (classes,)), 20)[2]

    gradient = jax.jit(jax.grad(compute_information))
    for scale in (2.0, 60.0, 1e4):
        assert_close(
            gradient(scale),
            (compute_expected(scale + 1e-4) - compute_expected(scale - 1e-4)) / 2e-4,
        )


def test_infinite_samples_give_an_infinite_mean():
    mean, _ = mc.predict(make_key(), lambda k: jax.random.normal(k) - jnp.inf, 5, chunk_size=2)
    assert mean == -np.inf


def test_sharded_samples_match_unsharded_samples():
    def compute_moments(k, x):
        return mc.predict(k, lambda k: jaxdrop.dropout(k, x, 0.5).output, 6, chunk_size=2)

    x = np.ones((4, 8), np.float32)
    with jax.set_mesh(make_cpu_mesh("Explicit")):
        sharded = jax.device_put(x, jax.P("a"))
        explicit = compute_moments(make_key(), sharded)
        manual = jax.shard_map(
            lambda x: compute_moments(jax.lax.pcast(make_key(), "a", to="varying"), x),
            out_specs=jax.P("a"),
        )
        halves = jax.jit(manual)(sharded)
    assert_close(explicit, compute_moments(make_key(), x))
    assert_close(halves, [np.tile(moment, (2, 1)) for moment in compute_moments(make_key(), x[:2])])


def test_a_compiled_loop_runs_the_models_effects_once_for_each_sample():
    def fn(k):
        jax.debug.callback(calls.append, jax.random.bits(k))
        return jax.random.normal(k)

    calls = []
    jax.jit(lambda k: mc.predict(k, fn, 12, chunk_size=4))(make_key())
    jax.effects_barrier()
    assert len(calls) == 12


def test_donated_array_is_not_deleted_between_chunks():
    cache = jnp.arange(4.0)
    step = jax.jit(lambda k, c: (jax.random.normal(k, (4,)) + c, c + 1), donate_argnums=1)
    mean, _ = mc.predict(make_key(), lambda k: step(k, cache)[0], 20, chunk_size=2)
    assert_close(mean, draw_samples(lambda k: jax.random.normal(k, (4,)), 20).mean(0) + cache, 1e-5)


@pytest.mark.parametrize("wrapper", ["shard_map", "checkpoint"])
def test_shard_map_and_long_checkpoints_use_one_compiled_loop(wrapper):
    def body(x):
        return functools.reduce(lambda x, _: jnp.sin(x), range(50), x)

    specs = {"mesh": make_cpu_mesh("Auto"), "in_specs": jax.P("a"), "out_specs": jax.P("a")}
    layer = jax.shard_map(body, **specs) if wrapper == "shard_map" else jax.checkpoint(body)
    count = 10 if wrapper == "shard_map" else 500
    for _ in range(2):
        with record_compilations() as events:
            mc.predict(
                make_key(), lambda k: layer(jax.random.normal(k, (28,))), count, chunk_size=1
            )
    assert len(events) == 1
