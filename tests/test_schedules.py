"""jaxdrop.schedules."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdrop
from jaxdrop import dl4j, schedules
from tests.helpers import assert_close, make_key
from tests.variants.cases import also_optimized


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (schedules.curriculum(0.4, 100), lambda t: 0.4 * (1 - math.exp(-t / 10))),
        (schedules.early(0.4, 37), lambda t: 0.4 * max(1 - t / 37, 0)),
        (schedules.early(0.4, 37, decay="none"), lambda t: 0.4 * (t < 37)),
        (schedules.late(0.4, 37), lambda t: 0.4 * (t >= 37)),
        (schedules.by_epoch(np.array([0.1, 0.2, 0.3]), 37), lambda t: min(t // 37 + 1, 3) / 10),
        (schedules.by_epoch(optax.linear_schedule(0, 1, 4), 37), lambda t: min(t // 37 / 4, 1)),
        (schedules.by_depth(schedules.late(0.4, 37), 5)(1), lambda t: 0.1 * (t >= 37)),
    ],
)
@also_optimized
def test_values_match_the_formula_eagerly_and_under_jit(schedule, formula):
    jitted = jax.jit(schedule)
    for step in (0, 1, 36, 37, 74, 10**9):
        assert_close((schedule(step), jitted(step)), (formula(step),) * 2)


@pytest.mark.parametrize("length", [2**31, 3 * 10**9, 10**10, 10**20])
def test_length_may_overflow_int32(length):
    def compute_rates(step):
        return [
            schedules.curriculum(0.5, length)(step),
            schedules.early(0.5, length)(step),
            schedules.late(0.5, length)(step),
            schedules.by_epoch([0.5, 0.25], length)(step),
        ]

    def compute_expected(step):
        progress = int(step) / length
        is_late = int(step) >= length
        rates = [-math.expm1(-10 * progress), max(1 - progress, 0), is_late, 1 - is_late / 2]
        return [0.5 * rate for rate in rates]

    jitted = jax.jit(compute_rates)
    for step in (10**9, np.uint32(3 * 10**9 - 1), np.uint32(3 * 10**9), np.float32(2**40)):
        assert_close(jitted(step), compute_expected(step))
    for step in (length - 1, length, np.int64(10**10 - 1), np.uint64(10**10)):
        assert_close(compute_rates(step), compute_expected(step))


def test_steps_and_layers_may_be_arrays():
    by_layer = schedules.by_depth(schedules.by_epoch(lambda epoch: epoch.astype(float) / 4, 2), 3)
    assert_close(by_layer(2)(jnp.arange(4)), np.array([0, 0, 0.25, 0.25]))
    assert_close(schedules.by_depth(0.5, 201)(jnp.int8([0, 100])), np.array([0, 0.25]))


@pytest.mark.parametrize(
    "create",
    [
        lambda rate: schedules.curriculum(rate, 10),
        lambda rate: schedules.early(rate, 10),
        lambda rate: schedules.late(rate, 1),
        lambda rate: schedules.by_epoch(np.array([rate, 0.1]), 10),
        lambda rate: schedules.by_epoch(schedules.early(rate, 10), 10),
        lambda rate: schedules.by_depth(rate, 3),
        lambda rate: schedules.by_depth(schedules.early(rate, 10), 3)(jnp.array(1)),
        lambda rate: dl4j.drop_rate(dl4j.MapSchedule({0: rate})),
        lambda rate: dl4j.StepSchedule(rate, 0.5, 10),
    ],
)
def test_schedules_are_picklable_and_compare_by_their_arguments(create):
    schedule, restored = create(0.5), pickle.loads(pickle.dumps(create(jnp.array(0.5))))
    assert len({schedule, restored, create(0.25)}) == 2
    assert schedule == restored and schedule(2) == restored(2) != create(0.25)(2)


def test_by_epoch_rejects_a_mapping_and_a_set():
    for rates in ({0: 0.1, 1: 0.3}, {0.1, 0.3}):
        with pytest.raises(TypeError, match=f"rates cannot be the {type(rates).__name__}"):
            schedules.by_epoch(rates, 10)


def test_by_depth_accepts_a_scanned_layer_index():
    def layer(_, index):
        return None, jaxdrop.drop_path(
            make_key(), jnp.ones(200), schedules.by_depth(0.75, 4)(index)
        ).output.max()

    scales = jax.lax.scan(layer, None, jnp.arange(5))[1]
    assert_close(scales[:4], np.array([1, 4 / 3, 2, 4]))
    assert np.isnan(scales[4])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.curriculum(10, 100), "curriculum: rate must be in"),
        (lambda: schedules.early(0.1, 0), "early: steps cannot be 0"),
        (lambda: schedules.early(0.1, 9, decay="cosine"), "decay cannot be 'cosine'"),
        (lambda: schedules.by_depth(0.1, 3)(3), "no layer 3"),
        (lambda: schedules.by_epoch([], 3), "rates is empty"),
    ],
)
def test_invalid_arguments_raise(make, message):
    with pytest.raises(ValueError, match=message):
        make()
