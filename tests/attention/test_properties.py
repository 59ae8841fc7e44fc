"""Random combinations of attention's options and sizes match the dense reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.attention.reference import ON_GPU, TRITON, check_against_reference, make_qkv
from tests.helpers import make_data


@pytest.mark.parametrize(
    "implementation",
    [pytest.param("tiled", marks=pytest.mark.slow), *[TRITON] * ON_GPU],
    indirect=True,
)
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 2**32 - 1))
def test_options_combine(implementation, seed):
    rng = np.random.default_rng(seed)
    queries, keys, head_dim, value_dim = rng.integers(1, [200, 200, 40, 40]).tolist()
    kv_heads, group_size = rng.integers(1, 3, 2).tolist()
    heads, weights_shape = kv_heads * group_size, (2, kv_heads * group_size, queries, keys)

    def sample_broadcast_shape(shape):
        return tuple(size if rng.random() < 0.6 else 1 for size in shape)

    def sample_segment_ids(length):
        return np.sort(rng.integers(0, 3, (2, length))) * 77 % 100

    choices = {
        "is_causal": True,
        "local_window_size": tuple(rng.integers(0, 150, 2)),
        "broadcast_dims": rng.integers(0, 4, 2).tolist(),
        "query_seq_lengths": rng.integers(0, queries + 9, 2),
        "key_value_seq_lengths": rng.integers(0, keys + 9, 2),
        "mask": rng.random(sample_broadcast_shape(weights_shape)) < 0.8,
        "bias": make_data((*sample_broadcast_shape(weights_shape[:3]), keys)),
        "scale": jnp.float32(rng.uniform(-0.5, 0.5)),
        "segment_ids": (sample_segment_ids(queries), sample_segment_ids(keys)),
        "prefix_lengths": rng.integers(0, keys, 2),
        "query_offset": rng.integers(-queries, keys, 2) // 2,
        "logits_soft_cap": rng.uniform(1, 9),
        "relative_bias": make_data((*sample_broadcast_shape([heads]), queries + keys - 1)),
        "return_residual": True,
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.4}
    options |= {"is_causal": True} if "prefix_lengths" in options else {}
    if {"relative_bias", "query_offset"} <= options.keys():  # Query positions must be below `keys`.
        options["relative_bias"] = make_data((heads, 2 * keys - 1))
        options["query_offset"] = rng.integers(0, keys, 2)
        options["query_seq_lengths"] = keys - options["query_offset"]
    q, k, _ = make_qkv(2, queries, keys, heads, kv_heads, head_dim)
    # The gradient of the scale is a sum that mostly cancels.
    with jax.default_matmul_precision("highest" if "scale" in options else "default"):
        check_against_reference(
            implementation, (q, k, make_data((2, keys, kv_heads, value_dim))), **options
        )
