"""An argument that is one array accepts a sequence of numbers, but not a sequence of arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from jaxdrop import dl4j, mc, plot
from tests import reference
from tests.helpers import assert_same, make_key

X = np.ones((2, 4), np.float32)
IDS = X.astype(np.int32)
FUNCTION_NAMES = ["dropout", "alpha_dropout", "gaussian_dropout", "gaussian_noise"]
FUNCTION_NAMES += ["concrete_dropout", "spatial_dropout", "drop_path", "token_dropout"]
CALLS = {
    name: lambda x, name=name: getattr(jaxdrop, name)(make_key(), x, 0.5) for name in FUNCTION_NAMES
}
CALLS |= {
    "drop_block": lambda x: jaxdrop.drop_block(make_key(), x, 0.5, block_size=2),
    "zoneout new": lambda x: jaxdrop.zoneout(make_key(), x, X, 0.5),
    "zoneout old": lambda x: jaxdrop.zoneout(make_key(), X, x, 0.5),
    "word_dropout ids": lambda x: jaxdrop.word_dropout(make_key(), x, 0.5, replacement=0),
    "word_dropout replacement": lambda x: jaxdrop.word_dropout(make_key(), IDS, 0.5, replacement=x),
    "word_dropout protect": lambda x: jaxdrop.word_dropout(
        make_key(), IDS, 0.5, replacement=0, protect=x
    ),
    "stochastic_depth x": lambda x: jaxdrop.stochastic_depth(make_key(), jnp.sin, x, 0.5),
    "stochastic_depth branch": lambda x: jaxdrop.stochastic_depth(make_key(), lambda _: x, X, 0.5),
    "apply_mask x": lambda x: jaxdrop.apply_mask(x, True, 0.5),
    "apply_mask mask": lambda x: jaxdrop.apply_mask(X, x, 0.5),
    "concrete_regularizer": lambda x: jaxdrop.concrete_regularizer(
        x, 0.5, weight_scale=1, dropout_scale=1
    ),
    "attention": lambda x: jaxdrop.attention(make_key(), x, x, x, 0.5),
    "classify": lambda x: mc.classify(make_key(), lambda _: x, 2),
    "l2_normalize": dl4j.l2_normalize,
    "crop_1d": lambda x: dl4j.crop_1d(x, 1),
    "merge": lambda x: dl4j.merge([x, X]),
    "plot.mask x": lambda x: plot.mask(x, True),
    "plot.mask mask": lambda x: plot.mask(X, x),
    "plot.band": lambda x: plot.band(X, (x, X)),
}
SEQUENCES = [jaxdrop.Masked(X, X > 0), jaxdrop.Noisy(1.0, 0.0), (X, X), [jnp.asarray(X)], [(X, X)]]


@pytest.mark.parametrize("name", CALLS)
def test_functions_reject_a_sequence_of_arrays(name):
    for sequence in SEQUENCES:
        with pytest.raises((TypeError, ValueError), match=r"one array.*\.output"):
            CALLS[name](sequence)


@pytest.mark.parametrize("name", ["Dropout", "DropPath", "GaussianNoise", "TokenDropout"])
def test_modules_reject_a_sequence_of_arrays(name):
    pytest.importorskip("flax")
    nnx_layer = getattr(jaxdrop.nnx, name)(0.5)
    linen_layer = getattr(jaxdrop.linen, name)(0.5, deterministic=False)
    for sequence in SEQUENCES:
        with pytest.raises(TypeError, match=r"x must be one array.*\.output"):
            nnx_layer(sequence, rngs=make_key())
        with pytest.raises(TypeError, match=r"x must be one array.*\.output"):
            linen_layer.apply({}, sequence, rng=make_key())


@pytest.mark.parametrize("join", [dl4j.stack, dl4j.merge])
def test_merge_and_stack_reject_a_result_tuple(join):
    with pytest.raises(TypeError, match=r"\.output"):
        join(jaxdrop.Noisy(X, X))


@pytest.mark.parametrize("x", [(1.0, 1.0), [(1.0, 1.0)] * 3, [np.float32(1), np.ones((), "f")]])
def test_a_sequence_of_numbers_is_converted_to_an_array(x):
    expected = 2 * reference.draw_reference_mask(make_key(), np.shape(x), 0.5)
    assert_same(jaxdrop.dropout(make_key(), x, 0.5).output, expected)
    assert_same(jax.jit(jaxdrop.dropout)(make_key(), x, 0.5).output, expected)
