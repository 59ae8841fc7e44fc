"""Rates that a module holds: learned, traced, assigned later, or scheduled down to 0."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxdrop
from tests.helpers import assert_close, assert_same, make_data, make_key

pytestmark = pytest.mark.lenient
X = np.asarray(make_data((8, 16)))
ONES = np.ones((4000, 1), np.float32)
EARLY, LATE = jaxdrop.schedules.early(0.5, 10), jaxdrop.schedules.late(0.5, 10)


def compute_concrete_loss(rate):
    return jnp.sin(jaxdrop.concrete_dropout(make_key(), X, rate, temperature=2.0).output).sum()


def test_a_param_is_a_learned_rate():
    assert_same(compute_concrete_loss(nnx.Param(jnp.array(0.25))), compute_concrete_loss(0.25))
    assert jaxdrop.schedules.by_depth(nnx.Param(jnp.array(0.25)), 3)(1) == 0.125
    assert list(nnx.state(jaxdrop.nnx.ConcreteDropout(nnx.Param(jnp.array(0.25))))) == ["rate"]


def test_a_learned_rate_is_clamped_and_gets_only_an_inward_gradient():
    layer = jaxdrop.nnx.ConcreteDropout(nnx.Param(jnp.array(0.25)), temperature=2.0)

    def compute_loss(layer, sign):
        return sign * jnp.sin(layer(X, rngs=make_key())).sum()

    actual = nnx.jit(nnx.value_and_grad(compute_loss))
    reference = jax.jit(jax.value_and_grad(compute_concrete_loss))
    for stored, clamped in [(0.25, 0.25), (-0.5, 1e-4), (0.0, 1e-4), (1.5, 1 - 1e-4)]:
        layer.rate[...] = jnp.float32(stored)
        loss, gradient = reference(np.float32(clamped))
        for sign in (1.0, -1.0):
            is_outward = sign * gradient * (clamped - stored) > 0
            assert_close(
                actual(layer, sign), (sign * loss, 0 if is_outward else sign * gradient), 1e-3
            )
        assert layer.rate[...] == stored
    layer.rate[...] = jnp.float32(-0.5)
    assert_close(compute_loss(layer, 1), reference(np.float32(1e-4))[0], 1e-4)


def test_a_learned_rate_has_a_forward_derivative():
    def compute_loss(rate):
        layer = jaxdrop.nnx.ConcreteDropout(0.1, temperature=2.0)
        return jnp.sin(layer(X, rngs=make_key(), rate=nnx.Param(rate))).sum()

    with jaxdrop.forward_mode():
        tangent = jax.jit(jax.jacfwd(compute_loss))(0.25)
    assert_close(tangent, jax.jit(jax.grad(compute_concrete_loss))(0.25), 1e-4)


def test_each_kind_of_module_clamps_a_learned_rate():
    def compute_outputs(make_rate, stddev):
        rngs = nnx.Rngs(0)
        cell = nnx.GRUCell(16, 16, rngs=rngs)
        rates = dict.fromkeys(("input_rate", "state_rate", "zoneout_rate"), make_rate())
        heads = X.reshape(1, 8, 2, 8)
        hook = jaxdrop.nnx.AttentionFn(make_rate())
        return (
            jaxdrop.nnx.DropoutCell(cell, **rates)(X, X, key=make_key(), time=0),
            jaxdrop.nnx.GaussianNoise(0.1)(X, rngs=make_key(), rate=stddev),
            jaxdrop.nnx.DropConnect(cell, 0.1)(X, X, rngs=make_key(), rate=make_rate()),
            hook(heads, heads, heads, dropout_rng=make_key(), dropout_rate=0.1),
        )

    actual = jax.jit(lambda rate: compute_outputs(lambda: nnx.Param(rate), nnx.Param(-2 * rate)))
    assert_close(actual(-1.0), jax.jit(lambda: compute_outputs(lambda: 1e-4, 2.0))(), 1e-5)


def test_training_stays_finite_when_the_optimizer_drives_the_rate_below_0():
    rngs = nnx.Rngs(0)
    layer = jaxdrop.nnx.GaussianDropout(nnx.Param(jnp.array(0.1)), rngs=rngs)
    model = nnx.Sequential(layer, nnx.Linear(16, 1, rngs=rngs))
    optimizer, stored_rates = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param), []

    @nnx.jit
    def run_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(X) - X[:, :1]) ** 2))(model))

    for _ in range(60):
        run_step(model, optimizer)
        stored_rates.append(float(layer.rate[...]))
    assert min(stored_rates) < 0 and np.isfinite(model.layers[1].kernel[...]).all()


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_set_step_reaches_a_schedule_that_is_assigned_later(is_converted_first):
    model = nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(0)))
    if is_converted_first:
        jaxdrop.nnx.convert(model)
    model.set_attributes(rate=LATE)
    jaxdrop.nnx.set_step(jaxdrop.nnx.convert(model), 20)
    model.set_attributes(rate=jaxdrop.schedules.late(0.75, 10))  # The step stays set.
    assert_same(np.unique(model(ONES)), np.float32([0, 4]))


def test_any_module_accepts_a_schedule_later_also_when_stacked():
    stacked = nnx.vmap(lambda k: jaxdrop.nnx.GaussianNoise(jnp.float32(0), rngs=nnx.Rngs(k)))(
        jax.random.split(make_key(), 3)
    )
    cell = jaxdrop.nnx.DropoutCell(nnx.GRUCell(2, 2, rngs=nnx.Rngs(0)))
    hook = jaxdrop.nnx.AttentionFn(0.1)
    stacked.stddev = cell.zoneout_rate = hook.rate = LATE
    jaxdrop.nnx.set_step((stacked, cell, hook), 20)
    assert cell.step[...] == hook.step[...] == 20
    assert_close(nnx.vmap(lambda layer: layer(ONES).std())(stacked), np.full(3, 0.5), 0.02)


def test_a_traced_rate_in_a_constructor_is_state():
    def create_layers(index):
        rate, rngs = jaxdrop.schedules.by_depth(0.4, 3)(index), nnx.Rngs(make_key(index))
        cell = jaxdrop.nnx.DropoutCell(nnx.Module(), state_rate=rate)
        return jaxdrop.nnx.DropPath(rate, rngs=rngs), cell, jaxdrop.nnx.AttentionFn(rate)

    layers, cell, hook = nnx.jit(nnx.vmap(create_layers))(jnp.arange(3))
    expected = np.array([0, 0.2, 0.4])
    assert_close((cell.state_rate, hook.rate), (expected, expected))
    assert_close(nnx.vmap(lambda layer: (layer(ONES) == 0).mean())(layers), expected, 0.03)


@pytest.mark.parametrize(
    "make_schedule",
    [
        jaxdrop.schedules.by_depth(optax.linear_schedule(0.0, 0.8, 20), 3),
        lambda index: jaxdrop.schedules.by_epoch(jaxdrop.schedules.late(index / 5, 2), 5),
        lambda index: jaxdrop.schedules.by_epoch([0.9, index / 5], 10),
        lambda index: jax.tree_util.Partial(jnp.multiply, index / 50),
    ],
    ids=["by_depth", "nested", "table", "partial"],
)
def test_the_traced_arguments_of_a_schedule_are_state(make_schedule):
    def create_layer(index):
        return jaxdrop.nnx.Dropout(make_schedule(index), rngs=nnx.Rngs(make_key(index)))

    layers = nnx.jit(nnx.vmap(create_layer))(jnp.arange(3))
    jaxdrop.nnx.set_step(layers, 10)
    run_layers = nnx.scan(lambda layer: layer(ONES).max(), in_axes=0, out_axes=0)
    assert_close(nnx.jit(run_layers)(layers), 1 / (1 - np.array([0, 0.2, 0.4])), 1e-5)


def sample_nnx(rates, step, **kwargs):
    model = nnx.Sequential(*(jaxdrop.nnx.Dropout(rate, rngs=nnx.Rngs(0)) for rate in rates))
    jaxdrop.nnx.set_step(model, step)
    return jaxdrop.nnx.sampler(model, ONES, **kwargs)(make_key())


def sample_linen(rates, step, **kwargs):
    model = nn.Sequential([jaxdrop.linen.Dropout(rate, deterministic=False) for rate in rates])
    variables = jaxdrop.linen.set_step(model.init(make_key(), ONES), step)
    return jaxdrop.linen.sampler(model, variables, ONES, **kwargs)(make_key())


@pytest.mark.parametrize("sample", [sample_linen, sample_nnx])
def test_a_sampler_at_a_scheduled_rate_of_0_raises_or_gives_nan(sample):
    with pytest.raises(ValueError, match="draws no random"):
        sample([EARLY], 20)
    jitted = jax.jit(lambda step: sample([EARLY, 0.0], step))
    assert np.isnan(jitted(20)).all() and np.isfinite(jitted(0)).all()
    for rates in ([EARLY, LATE], [EARLY, 0.5]):
        output = jax.jit(lambda step, rates=rates: sample(rates, step))(20)
        assert_same(np.unique(output), np.float32([0, 2]))


@pytest.mark.parametrize("rate", [0.5, EARLY], ids=["number", "schedule"])
def test_a_jitted_sampler_of_scanned_nnx_layers_with_rates_in_state(rate):
    def create_layer(index):
        rate_of_layer = jaxdrop.schedules.by_depth(rate, 2)(index)
        return jaxdrop.nnx.Dropout(rate_of_layer, rngs=nnx.Rngs(make_key(index)))

    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(create_layer)(jnp.arange(2))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    model = Model()
    jaxdrop.nnx.set_step(model, 0)
    sample = nnx.jit(lambda model: jaxdrop.nnx.sampler(model, ONES)(make_key()))(model)
    assert np.unique(sample).tolist() == [0, 2]


def test_a_sampler_checks_rates_in_state_and_respects_a_step_on_the_call():
    assert np.isnan(jax.jit(lambda rate: sample_nnx([nnx.Variable(rate)], 0))(0.0)).all()
    layer = jaxdrop.nnx.Dropout(EARLY, rngs=nnx.Rngs(0))
    jaxdrop.nnx.set_step(layer, 20)
    assert_same(np.unique(jaxdrop.nnx.sampler(layer, ONES, step=0)(make_key())), np.float32([0, 2]))


@pytest.mark.parametrize("is_by_depth", [False, True])
def test_a_sampler_of_scanned_linen_layers_with_schedules(is_by_depth):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, index):
            rate = jaxdrop.schedules.by_depth(EARLY, 2)(index) if is_by_depth else EARLY
            return jaxdrop.linen.Dropout(rate, deterministic=False)(x), None

    model = nn.scan(Block, {"dropout_step": 0}, split_rngs={"dropout": True})()
    variables = model.init({"dropout": make_key()}, ONES, np.arange(2))

    def make_sampler(step):
        return jaxdrop.linen.sampler(
            model, jaxdrop.linen.set_step(variables, step), ONES, np.arange(2)
        )

    assert_same(np.unique(make_sampler(0)(make_key())[0]), np.float32([0, 2 if is_by_depth else 4]))
    if not is_by_depth:
        with pytest.raises(ValueError, match="draws no random"):
            make_sampler(20)


def test_the_regularizer_clamps_a_learned_rate():
    def compute_regularizer(rate):
        return jaxdrop.concrete_regularizer(X, nnx.Param(rate), weight_scale=0, dropout_scale=1)

    entropy = -1e-4 * np.log(1e-4) - (1 - 1e-4) * np.log1p(-1e-4)
    value, gradient = jax.jit(jax.value_and_grad(compute_regularizer))(-0.5)
    assert_close((value, gradient), (-8 * entropy, 8 * np.log(1e-4 / (1 - 1e-4))), 1e-4)


def test_by_depth_clamps_a_learned_rate():
    compute_rate = jax.jit(lambda rate: jaxdrop.schedules.by_depth(rate, 3)(2))
    assert compute_rate(nnx.Param(jnp.array(-0.01))) == np.float32(1e-4)
