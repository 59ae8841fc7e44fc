"""Attention is fused only at sizes where fusion is faster."""

import jax
import jax.numpy as jnp
import pytest

from tests.accelerate.checks import apply_dropout, describe_replaced, describe_unreplaced
from tests.helpers import make_key


@pytest.mark.parametrize(
    ("query_length", "key_length", "head_dim", "keep_probability", "reason"),
    [
        (256, 256, 8, None, None),
        (32, 32, 8, 0.9, None),
        (128, 128, 8, None, "too few"),
        (1, 2**17, 8, 0.9, "too few"),
        (256, 256, 512, None, "too wide"),
    ],
)
def test_size_thresholds(query_length, key_length, head_dim, keep_probability, reason):
    def fn(q, k):
        weights = jax.nn.softmax(q @ k.T)
        return (
            apply_dropout(make_key(), weights, keep_probability) if keep_probability else weights
        ) @ k

    arrays = jnp.ones((query_length, head_dim)), jnp.ones((key_length, head_dim))
    assert ("attention" in describe_replaced(fn, *arrays)) == (reason is None)
    assert (reason or "") in describe_unreplaced(fn, *arrays)
