"""Converting a model written with Flax's own layers."""

import dataclasses
import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxdrop
from tests.helpers import assert_close, assert_same, make_data, make_key

pytestmark = pytest.mark.lenient
X = np.asarray(make_data((2, 5, 8)))


def find_mask_generators(function, *arguments):
    """Returns who draws masks in a function: Flax, jaxdrop's dropout and jaxdrop's attention."""
    program = str(jax.make_jaxpr(function)(*arguments))
    return {
        name
        for name in ("_bernoulli", "_train_array", "_run_attention")
        if f"name={name}" in program
    }


class Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        attention = nn.MultiHeadAttention(2, dropout_rate=0.3, deterministic=not self.train)
        return x + nn.Dropout(0.3)(attention(x), not self.train), None


def wrap_in_scan(block):
    return nn.scan(block, {"params": 0}, split_rngs={"params": True, "dropout": True}, length=2)


class Stack(nn.Module):
    block: type
    train: bool = True

    def setup(self):
        self.layers = self.block(self.train)

    def encode(self, x):
        return self.layers(x, None)[0]

    def __call__(self, x):
        return self.encode(x)


@pytest.mark.parametrize(
    "block",
    [Block, nn.jit(Block), nn.remat(Block), wrap_in_scan(nn.remat(Block))],
    ids=["plain", "jit", "remat", "scan"],
)
def test_linen(block):
    original = Stack(block)
    converted, variables = jaxdrop.linen.convert(original), original.init(make_key(), X)
    assert_same(converted.init(make_key(), X), variables)

    def find_training_generators(model, **options):
        return find_mask_generators(
            lambda x: model.apply(variables, x, rngs=make_key(), **options), X
        )

    assert find_training_generators(original) == {"_bernoulli"}
    assert (
        find_training_generators(converted)
        == find_training_generators(converted, method=Stack.encode)
        == {"_train_array", "_run_attention"}
    )
    assert find_training_generators(original) == {"_bernoulli"}
    assert_close(*(m.clone(train=False).apply(variables, X) for m in (converted, original)), 1e-2)
    report = jaxdrop.linen.conversion_report(original, X)
    assert list(report.replaced) == ["layers/MultiHeadAttention_0/attention_fn", "layers/Dropout_0"]
    assert not report.left


def test_a_converted_linen_module_works_as_a_part_bound_or_pickled():
    class Parent(nn.Module):
        change: object

        @nn.compact
        def __call__(self, x):
            return self.change(Block(True))(x)[0]

    original, converted = Parent(lambda block: block), Parent(jaxdrop.linen.convert)
    variables = original.init(make_key(), X)
    assert find_mask_generators(lambda x: converted.apply(variables, x, rngs=make_key()), X) == {
        "_train_array",
        "_run_attention",
    }
    assert isinstance(pickle.loads(pickle.dumps(jaxdrop.linen.convert(Block(True)))), Block)
    whole = jaxdrop.linen.convert(jaxdrop.linen.convert(original))
    expected = converted.apply(variables, X, rngs=make_key())
    assert_same(whole.bind(variables, rngs={"params": make_key()})(X), expected)
    assert_same(
        cloudpickle.loads(cloudpickle.dumps(whole)).apply(variables, X, rngs=make_key()), expected
    )


def test_linen_leaves_and_reports_what_is_not_flaxs_own():
    class Own(nn.Dropout):
        def __call__(self, x):
            return x

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.MultiHeadAttention(2, attention_fn=lambda q, k, v: v, name="custom")(x)
            partial = functools.partial(nn.dot_product_attention, bias=jnp.ones(1))
            x = nn.MultiHeadAttention(2, attention_fn=partial, name="partial")(x)
            return nn.jit(nn.Dropout)(0.1, deterministic=False, name="lifted")(Own(0.1)(x))

    report = jaxdrop.linen.conversion_report(Model(), X)
    assert set(report.replaced) == {"partial/attention_fn", "lifted"}
    assert set(report.left) == {"custom/attention_fn", "Own_0"}
    assert "left     Own_0: Own, a subclass of Dropout" in str(report)


class Own(nnx.Dropout):
    pass


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(
            2, 8, dropout_rate=0.3, decode=False, deterministic=False, rngs=rngs
        )
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.again = nnx.List(
            [self.dropout, nnx.Dropout(0.5, deterministic=True, rngs=rngs), Own(0.0)]
        )

    def __call__(self, x):
        return self.again[1](self.again[0](self.dropout(self.attention(x))))


def test_nnx():
    original, converted = Net(), Net()
    assert jaxdrop.nnx.convert(converted) is converted
    assert jax.tree.structure(nnx.state(converted)) == jax.tree.structure(nnx.state(original))
    assert converted.again[0] is converted.dropout and converted.again[1].deterministic
    assert find_mask_generators(lambda model: model(X), converted) == {
        "_train_array",
        "_run_attention",
    }
    assert find_mask_generators(lambda model: model(X), original) == {"_bernoulli"}
    assert_close(*(nnx.view(model, deterministic=True)(X) for model in (converted, original)), 1e-2)
    report = jaxdrop.nnx.conversion_report(original, X)
    assert (len(report.replaced), list(report.left)) == (3, ["again/2"])
    assert type(original.dropout) is nnx.Dropout and original.dropout.rngs.count[...] == 0
    assert jaxdrop.nnx.conversion_report(converted, X) == report


def test_each_convert_points_to_the_other():
    with pytest.raises(TypeError, match=r"jaxdrop.nnx.convert"):
        jaxdrop.linen.convert(Net())
    with pytest.raises(TypeError, match=r"jaxdrop.linen.convert"):
        jaxdrop.nnx.convert(Block(True))


class Parts(nn.Module):
    given: nn.Module

    def setup(self):
        self.encoder = Stack(Block)
        self.listed = [nn.Dropout(0.3, deterministic=False)]

    def parts(self):
        return {"encoder": self.encoder}

    def _private(self, x):
        return nn.Dropout(0.3, parent=None).apply({}, x, False, make_key())

    def __call__(self, x):
        return self.given(self.encoder(x))


@pytest.mark.parametrize(
    "part",
    [
        lambda model, x: model.given(x),
        lambda model, x: model.listed[0](x),
        lambda model, x: model.encoder.layers(x),
        lambda model, x: model._private(x),
        lambda model, x: model.parts()["encoder"](x),
        lambda model, x: model.encoder.unbind()[0].apply(
            model.encoder.variables, x, rngs=make_key()
        ),
    ],
)
@pytest.mark.parametrize("is_bound_first", [False, True])
def test_the_parts_of_a_bound_linen_model_are_converted(part, is_bound_first):
    original = Parts(nn.Dropout(0.3, deterministic=False))
    variables = jax.eval_shape(original.init, make_key(), X)

    def converted(variables, x):
        if not is_bound_first:
            return part(
                jaxdrop.linen.convert(original).bind(variables, rngs={"dropout": make_key()}), x
            )
        return part(
            jaxdrop.linen.convert(original.bind(variables, rngs={"dropout": make_key()})), x
        )

    assert find_mask_generators(converted, variables, X) - {"_run_attention"} == {"_train_array"}


def test_a_bound_linen_model_still_works_after_its_conversion_has_run():
    def both(variables):
        bound = Stack(Block).bind(variables, rngs={"dropout": make_key()})
        return jaxdrop.linen.convert(bound)(X), bound(X)

    variables = jax.eval_shape(Stack(Block).init, make_key(), X)
    assert find_mask_generators(both, variables) == {"_bernoulli", "_train_array", "_run_attention"}


def test_linen_name_scopes_and_a_models_own_hash_survive():
    class Scoped(nn.Module, kw_only=True):
        sizes: list = dataclasses.field(default_factory=lambda: [3])
        rate: float

        def __hash__(self):
            return 7

        @nn.compact_name_scope
        def up(self, x):
            return nn.Dropout(self.rate, deterministic=False)(nn.Dense(self.sizes[0])(x))

        def __call__(self, x):
            return self.up(x)

    original = Scoped(rate=0.3)
    converted, variables = jaxdrop.linen.convert(original), original.init(make_key(), X)
    assert_same(converted.init(make_key(), X), variables)
    assert find_mask_generators(
        lambda x: converted.bind(variables, rngs={"params": make_key()}).up(x), X
    ) == {"_train_array"}
    assert hash(converted) == 7 and converted.clone(rate=0.5).rate == 0.5


class Stored(nnx.Module):
    def __init__(self, store):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.forward = store(self)

    def block(self, x):
        return self.dropout(x)

    def __call__(self, x):
        return self.forward(x)


@pytest.mark.parametrize(
    "store",
    [
        lambda model: model.block,
        lambda model: functools.partial(Stored.block, model),
        lambda model: lambda x: model.dropout(x),
        lambda model: nnx.Sequential(model.block),
    ],
)
def test_stored_functions_call_the_converted_nnx_layers(store):
    model = Stored(store)
    report = jaxdrop.nnx.conversion_report(model, X)
    assert list(report.replaced) == ["dropout"] and "copy of the model" in report.left["unchecked"]
    assert_same(jaxdrop.nnx.convert(model)(X), jaxdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(0))(X))


def test_a_callback_still_updates_its_owner():
    class Trainer:
        def __init__(self):
            self.call_count, self.model = 0, Stored(lambda model: self.count_call)

        def count_call(self, x):
            self.call_count += 1

    trainer = Trainer()
    jaxdrop.nnx.convert(trainer.model)(X)
    assert trainer.call_count == 1


def test_a_converted_nnx_layer_is_the_one_that_its_constructor_builds():
    original, built = (
        layer(0.3, broadcast_dims=[1], deterministic=True, rng_collection="a", rngs=nnx.Rngs(0))
        for layer in (nnx.Dropout, jaxdrop.nnx.Dropout)
    )
    assert nnx.graphdef(jaxdrop.nnx.convert(original)) == nnx.graphdef(built)
