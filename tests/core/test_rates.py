"""Schedules, and invalid traced rates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify

import jaxdrop
from jaxdrop import dl4j, schedules
from tests.helpers import assert_close, make_key
from tests.variants.cases import also_optimized

TOTAL_STEPS = 1000
SCHEDULES = {
    "constant": optax.constant_schedule(0.2),
    "linear": optax.linear_schedule(0.1, 0, TOTAL_STEPS),
    "linear_up": optax.linear_schedule(0.1, 0.5, TOTAL_STEPS),
    "root": optax.polynomial_schedule(0.1, 0, 0.5, TOTAL_STEPS),
    "square": optax.polynomial_schedule(0.1, 0, 2, TOTAL_STEPS),
    "cosine": optax.cosine_decay_schedule(0.3, TOTAL_STEPS),
    "cosine_root": optax.cosine_decay_schedule(0.3, TOTAL_STEPS, exponent=0.5),
    "exponential": optax.exponential_decay(0.3, 10, 0.5),
    "staircase": optax.exponential_decay(0.3, 100, 0.5, staircase=True, end_value=0.01),
    "piecewise": optax.piecewise_constant_schedule(0.4, {100: 0.5, TOTAL_STEPS: 0.0}),
    "interpolated": optax.piecewise_interpolate_schedule(
        "linear", 0.4, {100: 0.5, TOTAL_STEPS: 0.0}
    ),
    "cosine_cycle": optax.cosine_onecycle_schedule(TOTAL_STEPS, 0.4),
    "linear_cycle": optax.linear_onecycle_schedule(TOTAL_STEPS, 0.4),
    "warmup_constant": optax.warmup_constant_schedule(0, 0.3, 100),
    "warmup_cosine": optax.warmup_cosine_decay_schedule(0, 0.3, 100, TOTAL_STEPS),
    "warmup_exponential": optax.warmup_exponential_decay_schedule(0, 0.3, 100, 100, 0.5),
    "restarts": optax.sgdr_schedule(
        [{"init_value": 0, "peak_value": 0.3, "warmup_steps": 50, "decay_steps": TOTAL_STEPS // 2}]
        * 2
    ),
    "joined": optax.join_schedules(
        [optax.constant_schedule(0.2), optax.polynomial_schedule(0.2, 0, 1.5, 963)], [37]
    ),
}


def compute_rate(schedule, step):
    """Returns the rate that `dropout` reads from a schedule."""
    options = {"rescale": "eval", "deterministic": True, "step": step}
    return 1 - jaxdrop.dropout(None, np.float32(1), schedule, **options).output


@pytest.mark.lenient
@pytest.mark.parametrize("name", SCHEDULES)
@also_optimized
def test_optax_schedules_work_up_to_and_past_their_end(name):
    schedule = SCHEDULES[name]

    jitted = jax.jit(lambda step: compute_rate(schedule, step))
    for step in (0, 1, TOTAL_STEPS // 2, TOTAL_STEPS - 1, TOTAL_STEPS, TOTAL_STEPS + 1, 10**6):
        expected = pytest.approx(float(schedule(step)), abs=5e-5)
        assert float(compute_rate(schedule, step)) == expected
        assert float(jitted(step)) == expected


@pytest.mark.lenient
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_every_integer_type_of_step_gives_the_same_rate(dtype):
    delayed = optax.linear_schedule(0.125, 0.5, 100, transition_begin=100_000)
    rates_at_step_100 = [
        (delayed, 0.125),
        (optax.piecewise_constant_schedule(0.5, {10: 0.5}), 0.25),
        (lambda step: step * step * step / 4e6, 0.25),
        (schedules.early(0.5, 100_000), 0.4995),
        (schedules.late(0.5, 2**16), 0),
        (schedules.by_epoch(delayed, 100_000), 0.125),
        (schedules.by_depth(delayed, 3)(1), 0.0625),
        (dl4j.drop_rate(delayed), 0.875),
        (dl4j.MapSchedule({0: 0.5, 2**16: 0.25}), 0.5),
        (dl4j.StepSchedule(0.5, 0.5, 100_000), 0.5),
        (dl4j.CycleSchedule(0, 1, 100_000, 0, 1), 0.002),
        (dl4j.SigmoidSchedule(0.5, 1e-5, 100_100), 0.5 / (1 + np.e)),
    ]

    def compute_rates(step):
        return [compute_rate(schedule, step) for schedule, _ in rates_at_step_100]

    expected, step = [rate for _, rate in rates_at_step_100], np.dtype(dtype).type(100)
    with jax.enable_x64(step.itemsize == 8):
        assert_close(jax.jit(compute_rates)(step), expected)
        for concrete_step in (step, np.asarray(step), jnp.asarray(step)):
            assert_close(compute_rates(concrete_step), expected)


@pytest.mark.lenient
def test_a_step_that_overflows_int32_is_never_wrapped():
    step, jitted = np.uint32(2**31 + 5), jax.jit(compute_rate, static_argnums=0)
    assert jitted(schedules.late(0.5, 2**31 + 5), step) == 0.5
    assert jitted(schedules.late(0.5, 2**31 + 6), step) == 0
    assert np.isnan(jitted(SCHEDULES["linear"], step))
    assert compute_rate(lambda step: jnp.minimum(step / 2**34, 1), np.int64(2**32)) == 0.25


@pytest.mark.lenient
def test_modules_read_the_unsigned_step_of_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx")
    step = nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(1), wrt=nnx.Param).step
    schedule, x = optax.linear_schedule(0.5, 0, 10, transition_begin=1000), jnp.ones(100)
    layer = jaxdrop.nnx.Dropout(schedule, rngs=nnx.Rngs(0))
    assert layer(x, step=step).max() == 2
    assert nnx.jit(lambda layer, step: layer(x, step=step))(layer, step).max() == 2
    linen_layer = jaxdrop.linen.Dropout(schedule, deterministic=False)
    assert linen_layer.apply({}, x, rng=make_key(), step=step[...]).max() == 2
    assert schedules.by_depth(schedule, 2)(1)(step) == schedules.early(0.5, 9)(step) == 0.5


def test_negative_base_beyond_the_tolerance_gives_nan():
    function = jax.jit(lambda t: jaxdrop.dropout(make_key(), 1.0, lambda t: (1 - t) ** 0.5, step=t))
    assert np.isnan(function(1.1).output)


def test_evaluation_needs_a_step_only_with_eval_rescaling():
    schedule = optax.constant_schedule(0.5)
    assert jaxdrop.dropout(None, 1.0, schedule, deterministic=True).output == 1
    with pytest.raises(ValueError, match="step="):
        jaxdrop.dropout(None, 1.0, schedule, deterministic=True, rescale="eval")


def sum_output(x, rate):
    return jaxdrop.dropout(make_key(), x, rate).output.sum()


def sum_scanned_output(x, rate):
    return lax.map(lambda rate: sum_output(x, rate), jnp.stack([rate * 0, rate])).sum()


@pytest.mark.parametrize(
    "function",
    [
        sum_output,
        jax.value_and_grad(jax.jit(sum_output)),
        jax.value_and_grad(jax.checkpoint(sum_output)),
        jax.value_and_grad(sum_scanned_output),
        lambda x, rate: jax.vmap(sum_output, (None, 0))(x, jnp.stack([rate * 0, rate])),
    ],
    ids=["plain", "jit", "checkpoint", "scan", "vmap"],
)
def test_checkify_detects_an_invalid_rate_under_transforms(function):
    x = jnp.ones(3)
    checked = jax.jit(checkify.checkify(function, checkify.nan_checks))
    assert checked(x, 0.5)[0].get() is None
    assert "nan generated" in checked(x, 1.5)[0].get()
    assert not jax.make_jaxpr(function)(x, 0.5).effects  # An effect would slow every dispatch.
