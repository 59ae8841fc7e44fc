"""`jaxdrop.nnx.accelerate` updates state as the original function does."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdrop
from tests.accelerate.checks import assert_trees_close, describe_replaced
from tests.helpers import assert_same, make_data

pytestmark = [pytest.mark.lenient, pytest.mark.usefixtures("disable_size_thresholds")]

X = make_data((2, 8, 4))


class Model(nnx.Module):
    def __init__(self, rate):
        self.rate, self.rngs = rate, nnx.Rngs(0)
        self.norm = nnx.BatchNorm(4, rngs=self.rngs)
        options = {"dropout_rate": rate, "deterministic": False, "decode": False}
        self.attention = nnx.MultiHeadAttention(2, 4, rngs=self.rngs, **options)

    def __call__(self, x, train=True):
        x = self.attention(self.norm(x))
        self.total = nnx.Intermediate(x.sum())
        return nnx.Dropout(self.rate, deterministic=not train)(x, rngs=self.rngs)


def get_state(model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: jaxdrop.nnx.accelerate(model)(X),
        lambda model: jaxdrop.nnx.accelerate(model.__call__)(X, train=True),
        lambda model: jaxdrop.nnx.accelerate(lambda x, *, module: module(x))(X, module=model),
        lambda model: jaxdrop.nnx.accelerate(
            functools.partial(lambda x, module: module(x), module=model)
        )(X),
        lambda model: jaxdrop.nnx.accelerate(functools.partial(model, train=False))(X, train=True),
        lambda model: nnx.jit(jaxdrop.nnx.accelerate(lambda model, x: model(x)))(model, X),
    ],
)
def test_rng_counts_statistics_and_new_variables_propagate_to_caller(call):
    model, reference_model = Model(1e-9), Model(1e-9)
    mean = model.norm.mean
    assert_trees_close(call(model), reference_model(X))
    assert_trees_close(get_state(model), get_state(reference_model))
    assert model.norm.mean is mean


def test_dropout_created_during_call_is_replaced_and_report_does_not_mutate_state():
    model, accelerated = Model(0.5), jaxdrop.nnx.accelerate(Model.__call__)
    assert describe_replaced(accelerated, model, X) == "attention with dropout; mask"
    assert_same(get_state(model), get_state(Model(0.5)))
    assert ((accelerated(model, X) == 0) != (accelerated(model, X) == 0)).any()


def test_gradients_under_nnx_transforms():
    def compute_loss(model):
        return jnp.sin(model(X)).sum()

    accelerated = nnx.jit(nnx.grad(jaxdrop.nnx.accelerate(compute_loss)))
    assert_trees_close(accelerated(Model(1e-9)), nnx.jit(nnx.grad(compute_loss))(Model(1e-9)))


def test_pure_accelerate_error_suggests_nnx_accelerate():
    with pytest.raises(Exception, match=r"jaxdrop\.nnx\.accelerate"):
        jaxdrop.accelerate(Model(0.5))(X)


def test_other_arguments_pass_through():
    rngs, sentinel = nnx.Rngs(0), object()
    accelerated = jaxdrop.nnx.accelerate(
        lambda r, value: (jax.random.bernoulli(r(), 0.5, (9,)), value)
    )
    assert accelerated(rngs, sentinel)[1] is sentinel and rngs.default.count[...] == 1


def test_arguments_without_modules_are_passed_unchanged():
    def fn(shape, model, x, log, **weights):
        log.append([*weights, *weights["z"]])
        return model(x).reshape(tuple(shape))

    log, shape = [], np.array([4, 16])
    partial_fn = functools.partial(fn, shape, log=log, z={"b": 1, 0: 2})
    assert_trees_close(
        jaxdrop.nnx.accelerate(partial_fn)(Model(0.0), X, a=1), Model(0.0)(X).reshape(4, 16)
    )
    assert log == [["z", "a", "b", 0]]


def test_module_dictionaries_preserve_order():
    def apply_layers(layers, x):
        for layer in layers.values():
            x = layer(x)
        return types.SimpleNamespace(output=x, layers=layers)

    rngs = nnx.Rngs(0)
    layers = {"z": nnx.Linear(4, 4, rngs=rngs), "a": nnx.Linear(4, 4, rngs=rngs), 0: jnp.tanh}
    result = jaxdrop.nnx.accelerate(apply_layers)(layers, X)
    assert_trees_close(result.output + 0, apply_layers(layers, X).output)
    assert list(result.layers) == ["z", "a", 0] and result.layers["a"] is layers["a"]


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit])
def test_pass_through_module_preserves_identity(transform):
    def outer(model):
        holder = types.SimpleNamespace(model=model)
        fn = jaxdrop.nnx.accelerate(lambda layer, holder: (holder, model, model.bias, layer(X)))
        returned_holder, closed_over, bias, output = fn(model, holder)
        assert (
            returned_holder is holder
            and holder.model is model
            and closed_over is model
            and bias is model.bias
        )
        return output

    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    assert_trees_close(transform(outer)(model), model(X))


def test_returned_dictionary_aliases_module_variables():
    class CallCounter(nnx.Module):
        def __init__(self):
            self.counts = nnx.data({"calls": nnx.BatchStat(jnp.zeros(()))})

        def __call__(self):
            self.counts["calls"][...] += 1
            return self.counts

    model = CallCounter()
    accelerated = jaxdrop.nnx.accelerate(model)
    assert accelerated()["calls"] is accelerated()["calls"] is model.counts["calls"]
    assert model.counts["calls"][...] == 2


def test_closed_over_module_in_new_module_raises():
    outer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"that it closes over.*as an argument"):
        jaxdrop.nnx.accelerate(lambda: nnx.Sequential(outer))()
    assert jaxdrop.nnx.accelerate(lambda x: nnx.Sequential(x))(outer).layers[0] is outer


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit])
def test_variables_that_hold_refs_are_updated(transform):
    def step(layer, total):
        total[...] += 1
        return layer(jnp.ones(99))

    layer = nnx.with_vars(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), ref=True)
    total, accelerated = (
        nnx.Variable(jnp.zeros(()), ref=True),
        transform(jaxdrop.nnx.accelerate(step)),
    )
    assert (accelerated(layer, total) != accelerated(layer, total)).any()
    assert layer.rngs.count[...] == total[...] == 2


def test_module_aliased_as_item_and_attribute():
    class AttributeDict(dict):
        def __init__(self, **items):
            super().__init__(items)
            vars(self).update(items)

    layer = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    accelerated = jaxdrop.nnx.accelerate(
        lambda container: (container.layer(X), container["layer"](X), container)
    )
    *_, container = accelerated(AttributeDict(layer=layer))
    assert container.layer is container["layer"] is layer and layer.rngs.count[...] == 2
