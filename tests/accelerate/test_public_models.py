"""Unmodified third-party models."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from benchmarks.public_models import MODELS, ModelConfig, build_keras_transformer
from tests.accelerate.checks import assert_trees_close, find_unreplaced_rng_calls
from tests.helpers import get_temp_size_in_bytes, make_key

pytestmark = [pytest.mark.lenient, pytest.mark.usefixtures("disable_size_thresholds")]

SMALL_CONFIG = ModelConfig(
    batch_size=2, sequence_length=16, hidden_size=8, num_heads=2, num_layers=1
)


def make_loss_and_grad(apply):
    return jax.value_and_grad(lambda *args: jnp.sin(apply(*args)).sum())


@pytest.mark.parametrize("name", MODELS)
def test_model_is_fully_replaced_and_unchanged_at_negligible_rate(name):
    # The masks are drawn and applied, but this rate is too small to drop anything.
    apply, parameters, inputs = MODELS[name](SMALL_CONFIG._replace(rate=1e-9))
    accelerated, arguments = jaxdrop.accelerate(apply), (parameters, make_key(), inputs)
    report = jaxdrop.acceleration_report(apply, *arguments)
    expected_label = "attention" if name == "Haiku" else "attention with dropout"
    assert expected_label in "; ".join(report.replaced.values()) and not report.left
    assert find_unreplaced_rng_calls(apply, *arguments) and not find_unreplaced_rng_calls(
        accelerated, *arguments
    )
    assert_trees_close(
        jax.jit(make_loss_and_grad(accelerated))(*arguments),
        jax.jit(make_loss_and_grad(apply))(*arguments),
    )


def test_gpt2_preserves_distribution_with_fully_masked_rows():
    apply, parameters, (ids, mask) = MODELS["Hugging Face GPT-2"](SMALL_CONFIG._replace(rate=0.3))
    parameters = jax.tree.map(lambda x: 20 * x if x.ndim == 2 else x, parameters)

    def sample_moments(apply, seed):
        apply_with_key = functools.partial(apply, parameters, inputs=(ids, mask[:, ::-1]))
        outputs = np.asarray(
            jax.jit(jax.vmap(apply_with_key))(jax.random.split(make_key(seed), 4000))
        )
        return np.stack([outputs, outputs**2], 1)

    original_moments, accelerated_moments = (
        sample_moments(apply, 0),
        sample_moments(jaxdrop.accelerate(apply), 1),
    )
    z_scores = (original_moments.mean(0) - accelerated_moments.mean(0)) / np.sqrt(
        (original_moments.var(0) + accelerated_moments.var(0)) / len(original_moments)
    )
    assert abs(z_scores).max() < 4.5


def test_bert_uses_less_temporary_memory():
    apply, parameters, inputs = MODELS["Hugging Face BERT"](
        SMALL_CONFIG._replace(sequence_length=1024, num_layers=2)
    )
    original_bytes, accelerated_bytes = (
        get_temp_size_in_bytes(make_loss_and_grad(function), parameters, make_key(), inputs)
        for function in (apply, jaxdrop.accelerate(apply))
    )
    assert accelerated_bytes < 0.4 * original_bytes


def test_keras_fit_reduces_loss():
    importlib.import_module("keras").utils.set_random_seed(0)
    model = build_keras_transformer(SMALL_CONFIG)
    compute_loss, reports = model.compute_loss_and_updates, []

    def compute_accelerated_loss(*args, **kwargs):
        reports.append(jaxdrop.acceleration_report(compute_loss, *args, **kwargs))
        return jaxdrop.accelerate(compute_loss)(*args, **kwargs)

    model.compute_loss_and_updates = compute_accelerated_loss
    model.compile("adam", "mse")
    seeds = [np.array(variable) for variable in model.non_trainable_variables]
    x = np.asarray(SMALL_CONFIG.make_features())
    losses = model.fit(x, x, epochs=60, verbose=0).history["loss"]
    assert "attention with dropout" in reports[0].replaced.values() and not reports[0].left
    assert np.mean(losses[-5:]) < 0.7 * np.mean(losses[:5])
    updated_seeds = model.non_trainable_variables
    assert seeds and not any(map(np.array_equal, seeds, updated_seeds))


@pytest.mark.parametrize("method", ["compute_loss_and_updates", "stateless_call"])
def test_keras_losses_and_metrics_exclude_padding(method):
    keras = importlib.import_module("keras")
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(3, 4, "normal", mask_zero=True)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding])
    setattr(model, method, jaxdrop.accelerate(getattr(model, method)))
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mse"])
    ids, targets = np.array([[1, 2, 0, 0]], np.int32), np.zeros((1, 4, 4), np.float32)
    expected = np.square(embedding.get_weights()[0][1:]).mean()
    training_losses = model.fit(ids, targets, verbose=0).history["loss"]
    np.testing.assert_allclose(
        [*training_losses, *model.evaluate(ids, targets, verbose=0)], expected, 1e-4
    )
