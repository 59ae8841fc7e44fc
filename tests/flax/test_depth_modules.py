"""`StochasticDepth` and `WordDropout`, in linen and nnx."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxdrop
from tests import reference
from tests.helpers import assert_close, assert_same, make_data, make_key, record_compilations

pytestmark = pytest.mark.lenient

X = make_data((4, 6))
SCHEDULE = optax.linear_schedule(0.0, 0.5, 10)


class Linen:
    """A branch with weights, statistics and dropout, behind the interface that `Nnx` has."""

    class Branch(nn.Module):
        inner_rate: float

        @nn.compact
        def __call__(self, x, gain=1.0, *, shift=0.0, deterministic=False):
            nn.BatchNorm(use_running_average=deterministic, momentum=0.0, name="norm")(x)
            y = nn.Dense(x.shape[-1], use_bias=False, name="dense")(x) * gain + shift
            return nn.Dropout(self.inner_rate)(y, deterministic)

    def __init__(self, rate, inner_rate=0.0, x=X, **options):
        self.layer = jaxdrop.linen.StochasticDepth(self.Branch(inner_rate), rate, **options)
        self.variables, self.calls = self.layer.init(make_key(), x, deterministic=False), 0

    def __call__(self, *args, jit=False, deterministic=False, **kwargs):
        def apply(variables, k):
            options = {"rngs": {"dropout": k}, "mutable": "batch_stats", "return_mask": True}
            return self.layer.apply(
                variables, *args, deterministic=deterministic, **options, **kwargs
            )

        self.calls += 1
        result, changes = (jax.jit(apply) if jit else apply)(self.variables, make_key(self.calls))
        self.variables |= changes
        return result

    def set_step(self, step):
        self.variables = jaxdrop.linen.set_step(self.variables, step)

    def kernel(self):
        return self.variables["params"]["layer"]["dense"]["kernel"]

    def mean(self):
        return self.variables["batch_stats"]["layer"]["norm"]["mean"]

    def sampler(self, **options):
        return jaxdrop.linen.sampler(self.layer, self.variables, X, deterministic=False, **options)

    def report(self):
        return jaxdrop.linen.conversion_report(self.layer, X, deterministic=False)


class Nnx:
    class Branch(nnx.Module):
        def __init__(self, width, inner_rate, rngs):
            self.norm = nnx.BatchNorm(width, momentum=0.0, rngs=rngs)
            self.dense = nnx.Linear(width, width, use_bias=False, rngs=rngs)
            self.dropout = nnx.Dropout(inner_rate, rngs=rngs)

        def __call__(self, x, gain=1.0, *, shift=0.0):
            self.norm(x)
            return self.dropout(self.dense(x) * gain + shift)

    def __init__(self, rate, inner_rate=0.0, x=X, **options):
        rngs = nnx.Rngs(0)
        branch = self.Branch(x.shape[-1], inner_rate, rngs)
        self.layer = jaxdrop.nnx.StochasticDepth(branch, rate, rngs=rngs, **options)

    def __call__(self, *args, jit=False, **kwargs):
        def apply(layer):
            return layer(*args, return_mask=True, **kwargs)

        return (nnx.jit(apply) if jit else apply)(self.layer)

    def set_step(self, step):
        jaxdrop.nnx.set_step(self.layer, step)

    def kernel(self):
        return self.layer.layer.dense.kernel[...]

    def mean(self):
        return self.layer.layer.norm.mean[...]

    def sampler(self, **options):
        return jaxdrop.nnx.sampler(self.layer, X, **options)

    def report(self):
        return jaxdrop.nnx.conversion_report(self.layer, X)


both_libraries = pytest.mark.parametrize("harness_class", [Linen, Nnx])
static_and_traced = pytest.mark.parametrize("rate", [0.5, SCHEDULE], ids=["static", "traced"])


@both_libraries
@static_and_traced
def test_arguments_are_gathered_with_their_examples_and_a_norm_sees_those_kept(harness_class, rate):
    model, gain, shift = (
        harness_class(rate, batched=["shift"]),
        make_data((4, 1), seed=1),
        make_data((4, 6), seed=2),
    )
    model.set_step(10)
    output, mask = model(X, gain, shift=shift, jit=True)
    assert mask.sum() == 2
    assert_close(output, X + 2 * mask * (X @ model.kernel() * gain + shift))
    assert_close(model.mean(), X[mask[:, 0]].mean(0))


@both_libraries
def test_a_norm_beside_large_weights_still_sees_only_those_kept(harness_class):
    x = make_data((4, 128))
    model = harness_class(SCHEDULE, x=x)
    model.set_step(10)
    _, mask = model(x, jit=True)
    assert_close(model.mean(), x[mask[:, 0]].mean(0))


@both_libraries
@pytest.mark.parametrize("jit", [False, True])
def test_a_skipped_layer_keeps_its_statistics(harness_class, jit):
    model, seen = harness_class(0.5, batch_axis=None), set()
    for i in range(5):
        before = model.mean()
        output, mask = model(X + i, jit=jit)
        seen.add(mask.item())
        assert_close(output, X + i + 2 * mask * ((X + i) @ model.kernel()), 1e-5)
        assert_close(model.mean(), (X + i).mean(0) if mask.item() else before)
    assert seen == {False, True}


@both_libraries
@static_and_traced
def test_dropout_in_the_branch_is_new_at_each_call_and_off_in_evaluation(harness_class, rate):
    x = jnp.ones((2, 64))
    model = harness_class(rate, inner_rate=0.5, x=x)
    model.set_step(10)
    first, second = (output[mask[:, 0]] == 1 for output, mask in (model(x, jit=True) for _ in "ab"))
    assert first.any() and (first != second).any()
    assert_close(model(x, deterministic=True).output, x + x @ model.kernel())


@both_libraries
def test_a_step_that_is_not_set(harness_class):
    with pytest.raises(ValueError, match="step is not set"):
        harness_class(SCHEDULE)(X)
    assert jnp.isnan(harness_class(SCHEDULE)(X, jit=True).output).all()


@both_libraries
@static_and_traced
@pytest.mark.parametrize("shared_mask", [False, True])
def test_sampler(harness_class, rate, shared_mask):
    model = harness_class(rate)
    model.set_step(10)
    samples = jax.jit(jax.vmap(model.sampler(shared_mask=shared_mask)))(
        jax.random.split(make_key(), 40)
    )
    kept = (samples != X).any(-1, keepdims=True)
    assert_close(samples, X + 2 * kept * (X @ model.kernel()))
    assert set(kept.sum(1).ravel().tolist()) == ({0, 4} if shared_mask else {2})
    assert kept.any(0).all() and not kept.all(0).any()


@both_libraries
@static_and_traced
def test_the_report_traces_into_the_branch(harness_class, rate):
    report = harness_class(rate, inner_rate=0.5).report()
    assert [path.lower()[:13] for path in report.replaced] == ["layer/dropout"]
    assert not report.left


def compute_reference_loss(kernels, masks, rates):
    x = X
    for kernel, mask, rate in zip(kernels, masks, rates, strict=True):
        x = x + mask * (x @ kernel) / (1 - rate)
    return jnp.sum(x**2)


def test_linen_under_scan_and_remat():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            branch = nn.Dense(6, use_bias=False, name="dense")
            layer = jaxdrop.linen.StochasticDepth(branch, SCHEDULE, deterministic=False)
            return tuple(layer(x, return_mask=True))

    axes, streams = {"params": 0, "dropout_step": 0}, {"params": True, "dropout": True}
    stack = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=streams, length=3)()
    variables = stack.init(make_key(), X, None)

    @jax.jit
    def run(step):
        def loss(params):
            own = jaxdrop.linen.set_step(variables | {"params": params}, step)
            output, masks = stack.apply(own, X, None, rngs={"dropout": make_key()})
            return jnp.sum(output**2), masks

        return jax.grad(loss, has_aux=True)(variables["params"])

    run(0)
    with record_compilations() as seen:
        gradients, masks = run(6)
    assert not seen and len(np.unique(masks, axis=0)) > 1
    expected = jax.grad(compute_reference_loss)(
        variables["params"]["dense"]["kernel"], masks, [0.3] * 3
    )
    assert_close(gradients, expected, 1e-4)


def test_nnx_under_scan_and_remat_with_a_rate_by_depth():
    @nnx.split_rngs(splits=3)
    @nnx.vmap
    def build(rngs):
        return jaxdrop.nnx.StochasticDepth(Nnx.Branch(6, 0.0, rngs), SCHEDULE, rngs=rngs)

    @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=(nnx.Carry, 0))
    @nnx.remat
    def stack(x, layer, i):
        return tuple(layer(x, rate=jaxdrop.schedules.by_depth(SCHEDULE, 3)(i), return_mask=True))

    def loss(layers):
        output, masks = stack(X, layers, jnp.arange(3))
        return jnp.sum(output**2), masks

    layers = build(nnx.Rngs(0))
    jaxdrop.nnx.set_step(layers, 10)
    gradients, masks = nnx.jit(nnx.grad(loss, has_aux=True))(layers)
    expected = jax.grad(compute_reference_loss)(
        layers.layer.dense.kernel[...], masks, [0, 0.25, 0.5]
    )
    assert masks.sum((1, 2)).tolist() == [4, 3, 2]
    assert_close(gradients["layer"]["dense"]["kernel"][...], expected, 1e-4)
    assert_close(layers.layer.norm.mean[...][0], X.mean(0))


def test_nnx_streams_that_come_with_the_call_advance():
    def branch(x, rngs):
        return jax.random.normal(rngs.noise(), x.shape)

    layer, rngs = jaxdrop.nnx.StochasticDepth(branch, 0.5), nnx.Rngs(dropout=0, noise=1)
    run = nnx.jit(lambda rngs, rate: layer(X, rngs=rngs, rate=rate))
    assert (run(rngs, 0.0) != run(rngs, 0.0)).all()
    assert rngs.noise.count[...] == rngs.dropout.count[...] == 2


def test_nnx_refuses_a_function_that_is_bound_to_weights():
    def apply(x, linear):
        return linear(x)

    def loss(linear):
        return jaxdrop.nnx.StochasticDepth(apply, 0.5)(X, linear, rngs=make_key()).sum()

    linear = nnx.Linear(6, 6, use_bias=False, rngs=nnx.Rngs(0))
    partial = functools.partial(apply, linear=linear)
    for function in (linear.__call__, partial, jax.checkpoint(partial)):
        with pytest.raises(TypeError, match="holds a Linear"):
            jaxdrop.nnx.StochasticDepth(function, 0.5)
    kept = X[reference.draw_reference_depth_mask(make_key(), 4, 0.5)]
    assert_close(nnx.grad(loss)(linear)["kernel"][...], 2 * kept.T @ np.ones((2, 6)), 1e-5)


def test_a_branch_that_sows_runs_on_every_example_where_the_rate_is_traced():
    class LinenSower(nn.Module):
        def __call__(self, x):
            self.sow("intermediates", "seen", x)
            return x

    class NnxSower(nnx.Module):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return x

    def in_linen(rate):
        layer = jaxdrop.linen.StochasticDepth(LinenSower(), rate, deterministic=False)
        output, state = layer.apply({}, X, rng=make_key(), mutable=True)
        return output, state["intermediates"]["layer"]["seen"]

    def in_nnx(rate):
        layer = jaxdrop.nnx.StochasticDepth(NnxSower(), rate)
        output, state = nnx.capture(layer, nnx.Intermediate)(X, rngs=make_key())
        return output, state["layer"]["seen"].get_value()

    mask = reference.draw_reference_depth_mask(make_key(), 4, 0.5)
    for run in (in_linen, in_nnx):
        assert_close(run(0.5), (X + 2 * mask[:, None] * X, X[mask]))
        assert_close(jax.jit(run)(0.5), (X + 2 * mask[:, None] * X, X))


def test_word_dropout_with_a_step_that_is_not_set():
    ids = np.arange(4)
    in_nnx = jaxdrop.nnx.WordDropout(SCHEDULE, replacement=9, rngs=nnx.Rngs(0))
    in_linen = jaxdrop.linen.WordDropout(SCHEDULE, replacement=9, deterministic=False)
    for run, state in [
        (nnx.jit(lambda layer: layer(ids)), in_nnx),
        (
            jax.jit(lambda own: in_linen.apply(own, ids, rngs=make_key())),
            in_linen.init(make_key(), ids),
        ),
    ]:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="call set_step"):
            np.asarray(run(state))


def test_word_dropout():
    ids = np.arange(60).reshape(3, 20) % 5
    options, call = {"replacement": 9, "broadcast_dims": 0}, {"protect": ids == 0}
    mask = reference.draw_reference_mask(make_key(), (1, 20), 0.5) | (ids == 0)
    expected = np.where(mask, ids, 9), mask

    layer = jaxdrop.linen.WordDropout(SCHEDULE, **options)
    variables = jaxdrop.linen.set_step(layer.init(make_key(), ids, False), 10)
    assert_same(layer.apply(variables, ids, False, make_key(), return_mask=True, **call), expected)
    assert layer.apply(variables, ids, True) is ids
    samplers = [jaxdrop.linen.sampler(layer, variables, ids, False, **call)]

    layer = jaxdrop.nnx.WordDropout(SCHEDULE, rngs=nnx.Rngs(0), **options)
    jaxdrop.nnx.set_step(layer, 10)
    assert_same(layer(ids, rngs=make_key(), return_mask=True, **call), expected)
    layer.eval()
    assert layer(ids) is ids
    for sample in [*samplers, jaxdrop.nnx.sampler(layer, ids, **call)]:
        assert (sample(make_key(0)) != sample(make_key(1))).any() and not sample(make_key())[
            ids == 0
        ].any()
