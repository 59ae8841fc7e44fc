"""jaxdrop.dl4j, and regression tests for known bugs of DL4J and libnd4j."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdrop
from jaxdrop import dl4j
from tests.helpers import assert_close, assert_same, make_data, make_key, to_double_precision
from tests.variants.cases import also_optimized

ONES = np.ones((40, 50), np.float32)


def make_layer_json(name, **fields):
    return {"@class": f"org.deeplearning4j.nn.conf.dropout.{name}", **fields}


def make_schedule_json(name, **fields):
    return {
        "@class": f"org.nd4j.linalg.schedule.{name}Schedule",
        "scheduleType": "ITERATION",
        **fields,
    }


def compute_cycle_value(i):
    t = i % 101
    if t < 90:
        return 0.15 + 1.35 * min(t, 90 - t) / 45
    return 0.15 * 0.1 ** (t - 91)


SCHEDULES = [
    (dl4j.FixedSchedule(0.3), make_schedule_json("Fixed", value=0.3), lambda i: 0.3),
    (
        dl4j.ExponentialSchedule(0.9, 0.99),
        make_schedule_json("Exponential", initialValue=0.9, gamma=0.99),
        lambda i: 0.9 * 0.99**i,
    ),
    (
        dl4j.InverseSchedule(0.9, 0.1, 2),
        make_schedule_json("Inverse", initialValue=0.9, gamma=0.1, power=2),
        lambda i: 0.9 / (1 + i / 10) ** 2,
    ),
    (
        dl4j.PolySchedule(0.2, 2, 90),
        make_schedule_json("Poly", initialValue=0.2, power=2, maxIter=90),
        lambda i: 0.2 * (1 + i / 90) ** 2 * (i < 90),
    ),
    (
        dl4j.SigmoidSchedule(0.9, 0.1, 45),
        make_schedule_json("Sigmoid", initialValue=0.9, gamma=0.1, stepSize=45),
        lambda i: 0.9 / (1 + math.exp(4.5 - i / 10)),
    ),
    (
        dl4j.StepSchedule(0.9, 0.5, 41),
        make_schedule_json("Step", initialValue=0.9, decayRate=0.5, step=41.0),
        lambda i: 0.9 / 2 ** (i // 41),
    ),
    (
        dl4j.MapSchedule({90: 0.1, 0: 0.5}),
        make_schedule_json("Map", values={"0": 0.5, "90": 0.1}),
        lambda i: 0.5 if i < 90 else 0.1,
    ),
    (
        dl4j.CycleSchedule(0.15, 1.5, 101, 10, 0.1),
        make_schedule_json(
            "Cycle",
            initialLearningRate=0.15,
            maxLearningRate=1.5,
            cycleLength=101,
            annealingLength=10,
            annealingDecay=0.1,
        ),
        compute_cycle_value,
    ),
    (
        dl4j.CosineWarmupSchedule(0.9, 0.2, 41, 90),
        {"@class": "org.nd4j.linalg.schedule.CosineWarmupSchedule"}
        | {"maxLR": 0.9, "minLR": 0.2, "warmupSteps": 41, "totalSteps": 90},
        lambda i: (
            0.9 * i / 41 if i < 41 else 0.55 + 0.35 * math.cos(math.pi * min(i - 41, 49) / 49)
        ),
    ),
]


@pytest.mark.parametrize(
    ("instance", "fields", "formula"), SCHEDULES, ids=[type(s[0]).__name__ for s in SCHEDULES]
)
@also_optimized
def test_schedules_match_their_formulas(instance, fields, formula):
    parsed = dl4j.from_json(make_layer_json("GaussianNoise", stddev="NaN", stddevSchedule=fields))
    unit, jitted = jaxdrop.gaussian_noise(make_key(), 0.0, 1.0).output, jax.jit(instance)
    for i in (0, 1, 41, 45, 82, 89, 90, 91, 150):
        assert instance(i) == pytest.approx(formula(i), rel=1e-14)
        assert_close(
            (jitted(i), parsed(make_key(), 0.0, iteration=i).output / unit), (formula(i),) * 2
        )


def test_cycle_schedule_matches_dl4j_reference_values():
    values = map(dl4j.CycleSchedule(0.15, 1.5, 100, 10, 0.1), (0, 45, 90, 91))
    assert list(values) == pytest.approx([0.15, 1.5, 0.15, 0.015])


@also_optimized
def test_decay_factor_near_1_is_accurate_under_jit():
    assert_close(jax.jit(dl4j.ExponentialSchedule(1, 1 - 1e-7))(10**7), math.exp(-1))


def test_a_traced_index_is_exact_beyond_the_precision_of_float32():
    start = 2**30
    for instance, expected in [
        (dl4j.SigmoidSchedule(1, 1, start), 1 / (1 + math.exp(-1))),
        (dl4j.CosineWarmupSchedule(1, 0, start, start + 2), 0.5),
        (dl4j.CycleSchedule(0.5, 1, start + 8, 8, 0.1), 0.05),
    ]:
        assert_close(jax.jit(instance)(start + 1), expected)


@pytest.mark.parametrize("field", ["pschedule", "pSchedule"])
@pytest.mark.parametrize("counter", ["iteration", "epoch"])
def test_retain_schedule_is_read_from_json(field, counter):
    values = make_schedule_json("Map", values={"0": 0.5, "5": 0.1}, scheduleType=counter.upper())
    text = json.dumps(
        make_layer_json("Dropout", p="NaN", helperAllowFallback=True, **{field: values})
    )
    function = dl4j.from_json(text.encode("utf-16"))
    compute_max = jax.jit(
        lambda i: function(make_key(), ONES, **{"iteration": 9, "epoch": 9, counter: i})[0].max()
    )
    assert_close((compute_max(4), compute_max(5)), (2, 10))
    assert_same(function(None, ONES, deterministic=True).output, ONES)
    with pytest.raises(ValueError, match=f"Pass {counter}="):
        function(make_key(), ONES)


def test_retain_probability_0_disables_dropout_unless_scheduled():
    assert dl4j.drop_rate(0.0) == 0
    assert_same(jax.vmap(dl4j.drop_rate)(jnp.array([0, 0.75])), np.array([0, 0.25]))
    assert_same(dl4j.from_json(make_layer_json("Dropout", p=0.0))(make_key(), ONES).output, ONES)
    scheduled = dl4j.from_json(
        make_layer_json("Dropout", pschedule=make_schedule_json("Fixed", value=0.0))
    )
    assert_same(scheduled(make_key(), ONES).output, 0 * ONES)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dl4j.PolySchedule(1, 1, 2**31), "max_iter cannot be 2147483648"),
        (lambda: dl4j.PolySchedule(1, 1, [5]), r"max_iter cannot be \[5\]"),
        (lambda: dl4j.SigmoidSchedule(1, 1, 10**400), "step_size cannot be"),
        (lambda: dl4j.ExponentialSchedule(1, -0.5), "gamma cannot be -0.5"),
        (lambda: dl4j.CycleSchedule(0.1, 1, 10, 11, 0.1), "annealing_length.*at most 10"),
        (lambda: dl4j.CosineWarmupSchedule(1, 0, 11, 10), "warmup_steps.*at most 10"),
        (lambda: dl4j.MapSchedule({0: 1, 1.5: 0.5}), "values cannot be"),
        (lambda: dl4j.MapSchedule({0: 1, math.inf: 0.5}), "values cannot be"),
    ],
)
def test_invalid_schedule_fields_are_named_in_the_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_step_schedule_accepts_a_step_beyond_int32():
    assert jax.jit(dl4j.StepSchedule(0.5, 0.1, 1e30))(7) == 0.5


def test_from_json_reads_each_dropout_class():
    def run_layer(name, x=ONES, **fields):
        return dl4j.from_json(make_layer_json(name, **fields))(make_key(), x)

    assert_same(np.unique(run_layer("Dropout", p=0.5, pschedule=None).output), np.array([0, 2]))
    assert run_layer("SpatialDropout", np.ones((2, 3, 4, 5)), p=0.5).mask.shape == (2, 3, 1, 1)
    noisy = run_layer("GaussianDropout", rate=0.1).output
    assert (noisy.mean(), noisy.std()) == pytest.approx((1, 0.333), abs=0.02)
    a = (0.8 + 9 * 0.8 * 0.2) ** -0.5
    alpha = run_layer("AlphaDropout", p=0.8, alpha=2, **{"lambda": 1.5}).output
    assert_close(np.unique(alpha), np.array([-3 * a + 0.6 * a, a + 0.6 * a]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_layer_json("Zoneout"), "unknown class.*Zoneout.*GaussianNoise"),
        (make_layer_json("Dropout"), "Dropout has no field 'p'"),
        (make_layer_json("Dropout", p="NaN"), "Dropout's p cannot be 'NaN'"),
        (make_layer_json("Dropout", p=80), r"p must be in \[0, 1\], got 80.*to keep"),
        (make_layer_json("AlphaDropout", p=0.5, alpha=1), "no field 'lambda'"),
        (make_layer_json("AlphaDropout", p=0, alpha=1, **{"lambda": 1}), "p cannot be 0"),
        (make_layer_json("SpatialDropout", p=0), "p cannot be 0"),
        (
            make_layer_json("Dropout", pschedule=make_schedule_json("Ramp")),
            "RampSchedule.*cannot be recovered",
        ),
        (
            make_layer_json(
                "Dropout", pschedule=make_schedule_json("Poly", initialValue=1, power=1)
            ),
            "no field 'maxIter'",
        ),
        (
            make_layer_json("Dropout", pschedule=make_schedule_json("Map", values={"3": 1})),
            "an entry for 0",
        ),
        ("model.json", "not readable JSON"),
        (None, "the layer has no dropout"),
        ("null", "the layer has no dropout"),
        ("[1]", "expected an object"),
        pytest.param("[" * 10**6, "not readable JSON", id="deep"),
        pytest.param(json.dumps(make_layer_json("Dropout", p=10**400)), "p cannot be", id="huge"),
    ],
)
def test_from_json_errors_name_the_cause(source, message):
    with pytest.raises(ValueError, match=message):
        dl4j.from_json(source)(make_key(), ONES)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("01a"), inner),
    max_leaves=4,
)


@given(st.data())
@pytest.mark.parametrize("fields", [fields for _, fields, _ in SCHEDULES])
def test_corrupted_field_is_parsed_or_raises_a_named_error(fields, data):
    corrupted = fields | {data.draw(st.sampled_from(sorted(fields))): data.draw(JSON)}
    try:
        dl4j.from_json(json.dumps(make_layer_json("Dropout", pschedule=corrupted)))
    except (TypeError, ValueError) as error:
        assert str(error).split(":")[0].endswith(("from_json", "Schedule"))


def test_l2_functions_match_numpy_and_have_finite_gradients_at_0():
    x, y = make_data((3, 4, 5)), make_data((3, 4, 5), seed=1)
    assert_close(
        dl4j.l2_normalize(x), to_double_precision(x) / np.linalg.norm(x, axis=(1, 2), keepdims=True)
    )
    assert_close(
        dl4j.l2_normalize(x, -1), to_double_precision(x) / np.linalg.norm(x, axis=2, keepdims=True)
    )
    assert_close(
        dl4j.l2_distance(x, y), np.linalg.norm(to_double_precision(x - y), axis=(1, 2))[:, None]
    )
    assert_close(dl4j.l2_normalize(jnp.full((1, 4), 6e4, jnp.float16)), np.full((1, 4), 0.5))
    with pytest.raises(ValueError, match="axes=0 for one vector"):
        dl4j.l2_normalize(x[0, 0])
    assert np.isfinite(jax.grad(lambda x: dl4j.l2_normalize(x).sum())(0 * x)).all()
    assert not jax.grad(lambda a: dl4j.l2_distance(a, x).sum())(x).any()


@pytest.mark.lenient
def test_stack_merge_repeat_and_crop_values_and_errors():
    assert dl4j.stack([[[[1]]], [[[2, 3]]]]).tolist() == [[[1, 0]], [[2, 3]]]
    merged = dl4j.merge([jnp.ones((1, 1), jnp.float16), [[2.0, 3.0]]], axis=-1)
    assert (merged.tolist(), merged.dtype) == ([[1, 2, 3]], np.float32)
    assert dl4j.repeat_vector([[1, 2]], 2).tolist() == [[[1, 1], [2, 2]]]
    assert dl4j.repeat_vector([[1, 2]], 2, time_axis=1).tolist() == [[[1, 2], [1, 2]]]
    assert dl4j.crop_1d([[[0, 1, 2, 3]]], [1, 0]).tolist() == [[[1, 2, 3]]]
    for join in (dl4j.stack, dl4j.merge, lambda pair: dl4j.l2_distance(*pair)):
        for other in ((3, 4), (2, 3, 1)):
            with pytest.raises(ValueError, match=rf"\(2, 3\) and \({str(other)[1:-1]}\)"):
                join([jnp.ones((2, 3)), jnp.ones(other)])
    with pytest.raises(ValueError, match="leave at least one"):
        dl4j.crop_1d(jnp.ones((1, 1, 4)), 2)


def compute_gradient(function, x, *arguments, **options):
    return jax.grad(lambda x: function(make_key(), x, *arguments, **options).output.sum())(x)


def test_the_gradient_is_not_zeros_when_everything_is_kept():
    assert_close(compute_gradient(jaxdrop.dropout, ONES, 1e-9), ONES)


def test_a_kept_zero_has_a_gradient():
    assert_same(
        compute_gradient(jaxdrop.dropout, 0 * ONES, 0.5),
        jaxdrop.dropout(make_key(), ONES, 0.5).output,
    )


def test_alpha_gradient_is_the_scale_where_kept():
    scale = (0.8 + 1.7580993408473766**2 * 0.16) ** -0.5
    mask = jaxdrop.keep_mask(make_key(), ONES.shape, 0.2)
    assert_close(compute_gradient(jaxdrop.alpha_dropout, ONES, 0.2), np.where(mask, scale, 0))


def test_dropout_with_noise_shape_drops_at_the_rate():
    assert (
        0.3 < np.mean(jaxdrop.dropout(make_key(), ONES, 0.5, noise_shape=(1, 50)).output == 0) < 0.7
    )


def test_jitted_function_evaluates_the_schedule_at_each_step():
    rate = dl4j.drop_rate(dl4j.MapSchedule({0: 1.0, 5: 0.5}))
    compute_max = jax.jit(
        lambda step: jaxdrop.dropout(make_key(), ONES, rate, step=step).output.max()
    )
    assert (compute_max(4), compute_max(5)) == (1, 2)


def test_drop_connects_gradient_is_masked():
    mask = jaxdrop.drop_connect(make_key(), ONES, 0.5).mask
    assert_same(
        compute_gradient(jaxdrop.drop_connect, ONES, 0.5, rescale="none"), np.where(mask, 1, 0)
    )
