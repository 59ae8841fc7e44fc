"""The dense reference implementation, and helpers that compare each back end with it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from tests.helpers import make_data, make_key, to_double_precision

ON_GPU = jax.default_backend() == "gpu"
# The tolerance, relative to the reference's norm. A GPU's float32 matmuls use TF32.
TF32_TOLERANCE = 3e-3
TOLERANCES = {
    "float32": TF32_TOLERANCE if ON_GPU else 2e-5,
    "float16": 3e-3,
    "bfloat16": 2e-2,
}
TRITON = pytest.param("triton", marks=pytest.mark.kernels)
# For the tables of test cases. `test_kernels.py` has a shorter table for the emulator.
parametrize_native_backends = pytest.mark.parametrize(
    "implementation",
    ["tiled", pytest.param("xla", marks=pytest.mark.slow), *[TRITON] * ON_GPU],
    indirect=True,
)


def make_qkv(batch=2, queries=70, keys=None, heads=2, kv_heads=None, head_dim=16, dtype=np.float32):
    kv_shape = (batch, keys or queries, kv_heads or heads, head_dim)
    shapes = (batch, queries, heads, head_dim), kv_shape, kv_shape
    return tuple(make_data(shape, dtype, seed) for seed, shape in enumerate(shapes))


def compute_bias_and_mask(
    shape,
    bias=None,
    relative_bias=None,
    mask=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    segment_ids=None,
    prefix_lengths=None,
    query_offset=None,
    **other_options,
):
    """Returns what is added to each logit and the attention mask, both of shape (B, H, T, S)."""

    def to_per_example(values):
        return jnp.asarray(values, np.int32).reshape(-1, 1, 1, 1)

    _, h, i, j = np.indices(shape, np.int32, sparse=True)
    position = i if query_offset is None else to_per_example(query_offset) + i
    total_bias = jnp.zeros(shape, np.float32)
    if bias is not None:
        total_bias += jnp.broadcast_to(bias, shape).astype(np.float32)
    if relative_bias is not None:
        table = jnp.atleast_2d(relative_bias).astype(np.float32)
        zero_distance_index = shape[2 if query_offset is None else 3] - 1
        total_bias += table[h % len(table), j - position + zero_distance_index]
    is_unmasked = jnp.ones(shape, bool)
    if is_causal:
        is_unmasked &= j <= position
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2).tolist()
        is_unmasked &= (position - left <= j) & (j <= position + right)
    if prefix_lengths is not None:
        is_unmasked |= j < to_per_example(prefix_lengths)
    if mask is not None:
        is_unmasked &= jnp.broadcast_to(jnp.asarray(mask, bool), shape)
    if segment_ids is not None:
        ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        is_unmasked &= (
            jnp.atleast_2d(ids[0])[:, None, :, None] == jnp.atleast_2d(ids[1])[:, None, None]
        )
    for index, lengths in ((i, query_seq_lengths), (j, key_value_seq_lengths)):
        if lengths is not None:
            is_unmasked &= index < to_per_example(lengths)
    return total_bias, is_unmasked & (total_bias != -np.inf)


def attend_reference(
    key,
    q,
    k,
    v,
    rate,
    bias=None,
    mask=None,
    scale=None,
    logits_soft_cap=None,
    return_residual=False,
    broadcast_dims=(),
    **options,
):
    heads, head_dim = q.shape[2:]
    q, k, v = (x.astype(np.float32).repeat(heads // x.shape[2], 2) for x in (q, k, v))
    logits = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest")
    logits *= head_dim**-0.5 if scale is None else scale
    if logits_soft_cap is not None:
        logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
    bias, visible = compute_bias_and_mask(logits.shape, bias=bias, mask=mask, **options)
    logits = jnp.where(visible, logits + bias, np.finfo(np.float32).min)
    weights = jnp.where(visible, jax.nn.softmax(logits), 0)
    shape = [1 if axis in broadcast_dims else size for axis, size in enumerate(logits.shape)]
    weights = jnp.where(jaxdrop.attention_keep_mask(key, shape, rate), weights / (1 - rate), 0)
    output = jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest")
    residual = jnp.where(visible.any(-1), jax.nn.logsumexp(logits, -1), -np.inf).swapaxes(1, 2)
    return (output, residual) if return_residual else output


def compute_output_and_gradients(function, *arrays):
    """Returns the results, and the gradient of each array for fixed random cotangents."""

    def make_cotangent(x):
        values = make_data(x.shape, jnp.bfloat16, seed=9).astype(x.dtype)
        return values + jnp.zeros_like(x)  # Sharded like the result.

    def run_passes(*arrays):
        results, vjp_fn = jax.vjp(function, *arrays)
        return *jax.tree.leaves(results), *vjp_fn(jax.tree.map(make_cotangent, results))

    return jax.jit(run_passes)(*arrays)


def assert_close_in_norm(actual, expected, dtype=np.float32):
    tolerance = TOLERANCES[np.dtype(dtype).name]
    for x_actual, x_expected in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        assert x_actual.shape == x_expected.shape
        x_actual, x_expected = to_double_precision(x_actual), to_double_precision(x_expected)
        x_actual, x_expected = (
            np.where((x_actual == -np.inf) & (x_expected == -np.inf), 0, x)
            for x in (x_actual, x_expected)
        )
        assert np.linalg.norm(x_actual - x_expected) <= tolerance * max(
            np.linalg.norm(x_expected), 0.1 * x_expected.size**0.5
        )
        assert np.abs(x_actual - x_expected).max() <= 10 * tolerance * max(
            np.abs(x_expected).max(), 1
        )


def check_against_reference(implementation, arrays, rate=0.3, **options):
    """Compares the results, and the gradients of q, k, v and of each option that is a JAX float.

    Except in the reference, all padding holds NaN or infinity: each fully masked query, its
    cotangents, and each key and value that no query attends to.
    """
    q, k, v = arrays
    array_options = {name: x for name, x in options.items() if isinstance(x, jax.Array)}
    learned = {n: x for n, x in array_options.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    # XLA is slow to fold reductions of a constant mask.
    traced = {n: options[n] for n in ("mask", "segment_ids") if options.get(n) is not None}
    traced = {n: x for n, x in traced.items() if not isinstance(x, bool)}
    output_shape = (*q.shape[:3], v.shape[3])
    cotangents = [make_data(output_shape, q.dtype, seed=9), make_data(q.shape[:3], seed=10)]
    cotangents = cotangents[: 1 + options.get("return_residual", False)]

    def compute_passes(function, arrays, cotangents, learned, traced):
        def attend(q, k, v, *values):
            arguments = options | traced | dict(zip(learned, values, strict=True))
            return jax.tree.leaves(function(make_key(), q, k, v, rate, **arguments))

        results, vjp_fn = jax.vjp(attend, *arrays, *learned.values())
        cotangents = [x.astype(y.dtype) for x, y in zip(cotangents, results, strict=True)]
        return *results, *vjp_fn(cotangents)

    @jax.jit
    def compute_reference(arrays, cotangents, learned, traced):
        shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
        _, visible = compute_bias_and_mask(shape, **options | traced | learned)
        return compute_passes(attend_reference, arrays, cotangents, learned, traced), visible

    expected, visible = compute_reference(arrays, cotangents, learned, traced)
    visible = np.asarray(visible)
    query_mask = visible.any(3).swapaxes(1, 2)
    key_mask = visible.reshape(len(k), k.shape[2], -1, k.shape[1]).any(2).swapaxes(1, 2)
    arrays = [poison_padding(q, query_mask), *(poison_padding(x, key_mask) for x in (k, v))]
    cotangents = [poison_padding(x, query_mask) for x in cotangents]
    function = functools.partial(jaxdrop.attention, implementation=implementation)
    actual = jax.jit(compute_passes, static_argnums=0)(
        function, arrays, cotangents, learned, traced
    )
    assert [x.dtype for x in actual] == [x.dtype for x in (*cotangents, *arrays, *learned.values())]
    assert_close_in_norm(actual, expected, q.dtype)
    return actual


def poison_padding(x, is_valid):
    """Returns `x` with non-finite and huge values where `is_valid`, (B, T, H), is false."""
    poison = np.resize([np.nan, np.inf, -np.inf, float(jnp.finfo(x.dtype).max)], x.shape[:3])
    expand = (..., *[None] * (x.ndim - 3))
    return np.where(is_valid[expand], np.asarray(x), poison.astype(x.dtype)[expand])
