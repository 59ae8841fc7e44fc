"""The README's example, on a padded batch, through the compiled Triton kernels."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from transformers import FlaxGPT2LMHeadModel, GPT2Config

import jaxdrop
from jaxdrop._attention.backends import table
from tests.attention.conftest import triton  # noqa: F401
from tests.helpers import make_key

pytestmark = [pytest.mark.lenient, pytest.mark.usefixtures("triton")]

IDS = np.random.default_rng(0).integers(0, 99, (2, 300))
IS_VALID = np.stack([np.arange(300) < 230, np.arange(300) >= 70])  # Right and left padding.


def compute_gradient(rate, backend_name=None):
    """Returns the gradient of the original loss, or of the accelerated one on a back end."""
    rates = {"attn_pdrop": rate, "embd_pdrop": rate, "resid_pdrop": rate}
    config = GPT2Config(99, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2, **rates)
    model = FlaxGPT2LMHeadModel(config)

    def compute_loss(params, key, ids, is_valid):
        logits = model(ids[:, :-1], is_valid[:, :-1], params=params, dropout_rng=key, train=True)[0]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
        return losses.mean(where=is_valid[:, :-1] & is_valid[:, 1:])

    with pytest.MonkeyPatch.context() as patch:
        if backend_name:  # The only back end, on any platform.
            backend = dataclasses.replace(table.BACKENDS[backend_name], platform=None)
            patch.setattr(table, "BACKENDS", {backend_name: backend})
            compute_loss = jaxdrop.accelerate(compute_loss)
        lowered = jax.jit(jax.grad(compute_loss)).lower(model.params, make_key(), IDS, IS_VALID)
    has_kernels = any(marker in lowered.as_text() for marker in ("callback", "triton_kernel"))
    assert has_kernels == (backend_name == "triton")
    return lowered.compile()(model.params, make_key(), IDS, IS_VALID)


@pytest.mark.parametrize(
    ("rate", "reference_backend"),
    # At 1e-9 the masks are drawn and applied but drop nothing, so the original is the reference.
    [(1e-9, None), pytest.param(0.1, "xla", marks=pytest.mark.kernels)],
)
def test_gpt2_gradient_matches_the_reference_on_a_padded_batch(rate, reference_backend):
    gradients = compute_gradient(rate, "triton"), compute_gradient(rate, reference_backend)
    errors = jax.tree.map(lambda x, y: np.linalg.norm(x - y) / np.linalg.norm(y), *gradients)
    assert np.max(jax.tree.leaves(errors)) < 5e-3, errors
