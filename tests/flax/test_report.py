"""`conversion_report` lists every draw that `convert` leaves."""

import linecache

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import jaxdrop

pytestmark = pytest.mark.lenient
X = jnp.ones((1, 8, 2, 4))


def get_source_lines(report):
    """Returns the source line of each draw that is left, with what the report says of it."""
    locations = (
        (*location.rpartition(":")[::2], description)
        for location, description in report.left.items()
    )
    return {
        linecache.getline(file, int(line)).strip(): description
        for file, line, description in locations
    }


class Attention(nn.Module):
    """Draws as Hugging Face's models and T5X do."""

    @nn.compact
    def __call__(self, x, deterministic=True):
        x = nn.Dense(4)(x)
        rng = None if deterministic else self.make_rng("dropout")
        options = {"dropout_rate": 0.5, "deterministic": deterministic, "dropout_rng": rng}
        weights = nn.dot_product_attention_weights(x, x, **options)
        if not deterministic:
            weights *= jax.random.bernoulli(self.make_rng("dropout"), 0.5, (1, 1, 8, 8))
        return nn.Dropout(0.1)(jnp.einsum("bhqk,bkhd->bqhd", weights, x), deterministic)


@pytest.mark.parametrize("lift", [lambda cls, **_: cls, nn.remat, nn.jit])
def test_linen_lists_each_draw_by_its_line_and_not_those_of_the_weights(lift):
    report = jaxdrop.linen.conversion_report(lift(Attention, static_argnums=2)(), X, False)
    assert get_source_lines(report) == {
        "weights = nn.dot_product_attention_weights(x, x, **options)": (
            "bernoulli in dot_product_attention_weights"
        ),
        'weights *= jax.random.bernoulli(self.make_rng("dropout"), 0.5, (1, 1, 8, 8))': (
            "bernoulli in Attention.__call__"
        ),
    }
    assert list(report.replaced) == ["Dropout_0"]


def test_a_call_that_cannot_show_every_draw_is_reported_as_unchecked():
    skipped = jaxdrop.nnx.conversion_report(Calls(lambda k, x: x), X, method="encode")
    assert "draws nothing" in skipped.left["unchecked"]
    assert (
        "deterministic=False" in jaxdrop.linen.conversion_report(Attention(), X).left["unchecked"]
    )
    assert "example arguments" in jaxdrop.nnx.conversion_report(Calls(None)).left["unchecked"]


class Calls(nnx.Module):
    def __init__(self, function):
        self.function, self.rngs, self.deterministic = function, nnx.Rngs(0), True

    def encode(self, x):
        return x if self.deterministic else self.function(self.rngs(), x)


@jax.custom_jvp
def with_own_rule(key, x):
    return x + jax.random.normal(key)


with_own_rule.defjvp(lambda primals, tangents: (with_own_rule(*primals), tangents[1]))


@pytest.mark.parametrize(
    ("function", "description"),
    [
        (lambda k, x: nnx.Dropout(0.1)(x, rngs=k), "bernoulli in Dropout.__call__"),
        (lambda k, x: jax.lax.map(jax.random.uniform, k[None]), "uniform in"),
        (lambda k, x: jax.lax.cond(x.any(), jax.random.normal, lambda k: 0.0, k), "normal in"),
        (jax.jit(lambda k, x: jax.random.gamma(k, x)), "gamma in"),
        (lambda k, x: jax.random.bits(jax.random.key_data(k)), "bits in"),
        (lambda k, x: jax.lax.rng_uniform(0.0, 1.0, ()), "rng_uniform in"),
        (
            lambda k, x: jax.value_and_grad(lambda x: with_own_rule(k, x).sum())(x),
            "normal in with_own_rule",
        ),
    ],
)
def test_nnx_lists_draws_made_during_a_call_wherever_they_are(function, description):
    model = Calls(function)
    ((location, found),) = jaxdrop.nnx.conversion_report(model, X, method="encode").left.items()
    assert location.startswith(f"{__file__}:") and description in found
    assert model.deterministic and model.rngs.default.count[...] == 0


def test_jaxdrops_own_draws_are_not_listed():
    def ours(key, x):
        x = jaxdrop.token_dropout(key, jaxdrop.gaussian_noise(key, x, 0.1).output, 0.5).output
        return jaxdrop.attention(key, x, x, x, 0.1)

    assert not jaxdrop.nnx.conversion_report(Calls(ours), X, method=Calls.encode).left
    scheduled = jaxdrop.nnx.Dropout(lambda step: 0.1, rngs=nnx.Rngs(0))
    assert not jaxdrop.nnx.conversion_report(scheduled, X).left


def test_both_ways_across_the_bridge():
    model = nnx.bridge.ToNNX(Attention(), rngs=nnx.Rngs(0)).lazy_init(X)
    report = jaxdrop.nnx.conversion_report(model, X, deterministic=False)
    assert report.left == jaxdrop.linen.conversion_report(Attention(), X, False).left
    assert "unchecked" in jaxdrop.nnx.conversion_report(model, X).left
    assert list(report.replaced) == ["."] and type(model.to_nnx__module) is Attention
    (description,) = jaxdrop.linen.conversion_report(
        nnx.bridge.to_linen(nnx.Dropout, 0.1), X
    ).left.values()
    assert description == "bernoulli in Dropout.__call__"


def test_draws_that_reach_no_output_are_not_listed():
    dropout = nn.Dropout(0.1, deterministic=False)
    model = nn.Sequential([nnx.bridge.to_linen(nnx.Linear, 4, 4), dropout])
    assert not jaxdrop.linen.conversion_report(model, X).left
