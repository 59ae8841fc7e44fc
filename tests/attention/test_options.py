"""Segments, prefixes, offsets, the soft cap, the relative bias and the residual."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from tests.attention.reference import (
    assert_close_in_norm,
    attend_reference,
    check_against_reference,
    compute_output_and_gradients,
    make_qkv,
    parametrize_native_backends,
)
from tests.helpers import (
    assert_same,
    get_temp_size_in_bytes,
    make_data,
    make_key,
    record_compilations,
)

RNG = np.random.default_rng(1)
PACKED_IDS = np.stack([np.repeat([5, -1, 37, 5], [90, 20, 130, 60]), np.repeat([0, 1], 150)])
CAUSAL = {"is_causal": True}
LONG_SIZES = {"queries": 300, "heads": 1}
CACHE_SIZES = {"batch": 1, "queries": 70, "keys": 300, "kv_heads": 1}
MASKED_KEYS = np.isin(np.arange(300), [3, 64, *range(200, 300)])

CASES = {
    "segments": (LONG_SIZES, {"segment_ids": PACKED_IDS}),
    "causal_segments": (LONG_SIZES, {"segment_ids": PACKED_IDS[0].astype(np.uint8)} | CAUSAL),
    "unsorted_segments": ({}, {"segment_ids": RNG.integers(0, 9, (2, 70))}),
    "paired_segments": (
        LONG_SIZES | {"queries": 100, "keys": 300},
        {"segment_ids": (PACKED_IDS[:, 80:180], PACKED_IDS)},
    ),
    "prefix": (LONG_SIZES, {"prefix_lengths": [0, 170]} | CAUSAL),
    "prefix_and_window": (
        LONG_SIZES,
        {"prefix_lengths": [4, 70], "local_window_size": 20} | CAUSAL,
    ),
    "offset": (LONG_SIZES | {"queries": 70, "keys": 300}, {"query_offset": 230} | CAUSAL),
    "offsets": (LONG_SIZES, {"query_offset": np.array([-140, 77]), "local_window_size": (30, 9)}),
    "decoding": ({"queries": 1, "keys": 200}, {"query_offset": [0, 131]} | CAUSAL),
    "soft_cap": (
        {},
        {"logits_soft_cap": 1.5, "bias": make_data((70, 70)), "scale": jnp.float32(0.8)},
    ),
    "large_soft_cap": ({}, {"logits_soft_cap": 1e4}),
    "relative": (
        LONG_SIZES | {"heads": 2, "keys": 150},
        {"relative_bias": make_data((2, 449))} | CAUSAL,
    ),
    "shared_relative": ({"keys": 33}, {"relative_bias": make_data((1, 102))}),
    "steep_relative": (LONG_SIZES, {"relative_bias": jnp.arange(599.0)[None] * 0.5 - 150}),
    "relative_offset": (
        CACHE_SIZES | {"batch": 2},
        {"relative_bias": make_data((2, 599)), "query_offset": [230, 17]} | CAUSAL,
    ),
    "relative_offset_0": (CACHE_SIZES, {"relative_bias": make_data((1, 599)), "query_offset": 0}),
    "padded_soft_cap": (
        {},
        {"logits_soft_cap": 2.0, "scale": jnp.float32(0.3), "query_seq_lengths": [70, 41]},
    ),
    "keys_masked_by_bias": (CACHE_SIZES, {"bias": np.where(MASKED_KEYS, -np.inf, 0)}),
    "keys_masked_by_segment": (
        CACHE_SIZES,
        {"segment_ids": (np.arange(70) // 60 * 2, MASKED_KEYS.astype(int))},
    ),
    "keys_masked_by_distance": (
        CACHE_SIZES,
        {"relative_bias": np.where(np.arange(369) >= 50, -np.inf, 0)},
    ),
    "keys_masked_by_distance_and_length": (
        CACHE_SIZES,
        {"relative_bias": np.where(np.arange(369) >= 70, -np.inf, 0), "query_seq_lengths": [30]},
    ),
    "keys_masked_by_query_length": (CACHE_SIZES, {"query_seq_lengths": [30]} | CAUSAL),
    "keys_masked_by_window": (CACHE_SIZES, {"query_offset": 100, "local_window_size": (5, 300)}),
    "keys_masked_by_two_options": (
        CACHE_SIZES,
        {"mask": (np.arange(300) != 9) | (np.arange(70)[:, None] < 9)} | CAUSAL,
    ),
    "residual": (LONG_SIZES, {"return_residual": True, "query_seq_lengths": [300, 100]} | CAUSAL),
    "biased_residual": ({}, {"return_residual": True, "bias": make_data((2, 1, 70)) + 200}),
    "all_options": (
        {"queries": 200, "keys": 300, "heads": 4, "kv_heads": 2},
        {
            "segment_ids": (PACKED_IDS[:, 100:], PACKED_IDS),
            "prefix_lengths": [9, 200],
            "query_offset": [100, 90],
            "local_window_size": 80,
            "logits_soft_cap": 2.0,
            "relative_bias": make_data((4, 599)),
            "return_residual": True,
            "bias": make_data((2, 1, 200, 300)),
            "mask": RNG.random((4, 200, 300)) < 0.9,
            "query_seq_lengths": [190, 200],
            "key_value_seq_lengths": [300, 280],
        }
        | CAUSAL,
    ),
}


@pytest.mark.parametrize("name", CASES)
@parametrize_native_backends
def test_values_and_gradients(implementation, name):
    sizes, options = CASES[name]
    check_against_reference(implementation, make_qkv(**sizes), **options)


@pytest.mark.parametrize(("head_dim", "value_dim"), [(48, 16), (16, 80)])
@parametrize_native_backends
def test_value_dim_differs_from_head_dim(implementation, head_dim, value_dim):
    check_against_reference(
        implementation,
        (*make_qkv(head_dim=head_dim)[:2], make_qkv(head_dim=value_dim)[2]),
        is_causal=True,
    )


def test_dropout_does_not_affect_the_residual_or_its_gradient(implementation):
    def compute_residual(rate, q, k, v):
        options = {"return_residual": True, "implementation": implementation}
        output, residual = jaxdrop.attention(make_key(), q, k, v, rate, **options)
        return residual + output.sum(-1) * float(rate == 1)  # At rate 1 the output is 0.

    expected = compute_output_and_gradients(functools.partial(compute_residual, 0.0), *make_qkv())
    for rate in (0.5, 1.0):
        assert_close_in_norm(
            compute_output_and_gradients(functools.partial(compute_residual, rate), *make_qkv()),
            expected,
        )


def test_residuals_merge_attention_over_two_halves_of_the_keys():
    q, k, v = (x[0] for x in make_qkv())
    halves = [
        jaxdrop.attention(None, q, k[part], v[part], 0.0, return_residual=True)
        for part in (slice(30), slice(30, None))
    ]
    merge_weights = jax.nn.softmax(jnp.stack([half.residual for half in halves]), 0)
    merged = (jnp.stack([half.output for half in halves]) * merge_weights[..., None]).sum(0)
    assert_close_in_norm(merged, jaxdrop.attention(None, q, k, v, 0.0))


def test_segment_ids_accept_lists_and_mixed_dtypes():
    arrays, ids = make_qkv(queries=4), np.array([[0, 0, 1, 1], [2, 3, 3, 3]])
    attend = functools.partial(jaxdrop.attention, make_key(), *arrays, 0.3)
    for segment_ids in (ids.tolist(), [ids, ids], (ids.astype(np.uint8), ids.astype(np.int8))):
        assert_same(attend(segment_ids=segment_ids), attend(segment_ids=ids))


def test_decoding_with_a_relative_bias_equals_the_full_pass():
    (q, k, v), table = make_qkv(queries=9), make_data((2, 17))
    attend = functools.partial(jaxdrop.attention, None, rate=0.0, relative_bias=table, **CAUSAL)
    expected = attend_reference(make_key(), q, k, v, 0.0, relative_bias=table, **CAUSAL)
    for start, stop in [(0, 4), (4, 5), (5, 9)]:
        assert_close_in_norm(
            attend(q[:, start:stop], k, v, query_offset=start), expected[:, start:stop]
        )
    with pytest.raises(ValueError, match=r"2S - 1\) = \(2, 17\), got \(2, 9\).*query_offset"):
        attend(q[:, :1], k, v, query_offset=0, relative_bias=table[:, :9])


def test_an_unmasked_distance_outside_the_relative_bias_gives_nan():
    (q, k, v), table = make_qkv(queries=4, keys=9), make_data((2, 17))
    attend = functools.partial(jaxdrop.attention, None, q, k, v, 0.0, relative_bias=table, **CAUSAL)
    is_nan = np.isnan(attend(query_offset=[7, -2])).any((2, 3))
    assert is_nan.tolist() == [[False, False, True, True], [False] * 4]
    assert np.isfinite(attend(query_offset=7, query_seq_lengths=2)).all()


def test_an_infinite_bias_masks_distances_outside_the_relative_bias(implementation):
    bias = np.where(np.arange(4)[:, None] < 2, 0, -np.inf)
    options = {"relative_bias": make_data((2, 17)), "query_offset": 7, "bias": bias}
    check_against_reference(implementation, make_qkv(queries=4, keys=9), **options)


def test_a_bfloat16_relative_bias_sums_its_gradient_in_float32():
    def compute_loss(table):
        options = {"relative_bias": table, "query_offset": np.ones(1024, int)}
        return jaxdrop.attention(None, q, k, v, 0.0, **options).sum()

    q, k, v = (x.repeat(1024, 0) for x in make_qkv(1, 1, 2, heads=1))
    compute_gradient = jax.jit(jax.grad(compute_loss))
    gradients = (compute_gradient(jnp.zeros(3, dtype)) for dtype in (jnp.bfloat16, np.float32))
    assert_close_in_norm(*gradients, jnp.bfloat16)


def test_decoding_with_a_relative_bias_exports_with_symbolic_sizes():
    def decode(function, q, k, table, offsets):
        return function(
            make_key(), q, k, k, 0.0, relative_bias=table, query_offset=offsets, **CAUSAL
        )

    arguments = *make_qkv(queries=1, keys=9)[:2], make_data((2, 17)), np.int32([8, 3])
    shapes = "b, 1, 2, 16", "b, s, 2, 16", "2, 2 * s - 1", "b"
    export = jax.export.export(jax.jit(functools.partial(decode, jaxdrop.attention)))
    exported = export(*jax.export.symbolic_args_specs(arguments, shapes))
    assert_close_in_norm(exported.call(*arguments), decode(attend_reference, *arguments))


def test_a_new_offset_does_not_recompile():
    attend = functools.partial(jaxdrop.attention, None, *make_qkv(queries=1, keys=9), 0.0, **CAUSAL)
    attend(query_offset=0), attend(query_offset=1)
    with record_compilations() as compiled:
        attend(query_offset=2)
    assert not compiled


@pytest.mark.parametrize(
    "options",
    [
        {"segment_ids": jnp.zeros((1, 16384), int)},
        {"segment_ids": (jnp.zeros((1, 16384), int), jnp.ones((1, 16384), int))},
        {"prefix_lengths": jnp.array([9])},
        {"query_offset": jnp.array([9])},
        {"logits_soft_cap": 30.0},
        {"relative_bias": jnp.zeros((4, 32767))},
        {"return_residual": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_add_at_most_20_percent_memory(options):
    def measure_memory(options):
        arrays = {name: x for name, x in options.items() if not isinstance(x, bool | float)}

        def compute_loss(q, k, v, arrays):
            results = jaxdrop.attention(make_key(), q, k, v, 0.1, **options | arrays | CAUSAL)
            return sum((x**2).sum() for x in jax.tree.leaves(results))

        x = jax.ShapeDtypeStruct((1, 16384, 4, 64), np.float32)
        return get_temp_size_in_bytes(
            jax.grad(compute_loss, (0, 1, 2, 3), allow_int=True), x, x, x, arrays
        )

    assert measure_memory(options) <= 1.2 * measure_memory({})


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_decoding_from_a_cache_with_unused_slots(dtype):
    q, k, v = make_qkv(queries=1, keys=300, dtype=dtype)
    options = {"mask": ~MASKED_KEYS, "logits_soft_cap": 3.0, "key_value_seq_lengths": [150, 0]}
    expected = attend_reference(make_key(), q, k, v, 0.3, **options)
    poisoned = [jnp.where(MASKED_KEYS[None, :, None, None], np.nan, x) for x in (k, v)]
    for cache in ((k, v), poisoned):
        assert_close_in_norm(
            jaxdrop.attention(make_key(), q, *cache, 0.3, **options), expected, dtype
        )


@pytest.mark.parametrize("learned", [False, True])
def test_a_batch_not_divisible_by_the_chunk_size(tiled, learned):
    bias = make_data((2, 40, 40))
    check_against_reference(tiled, make_qkv(7, 40), bias=bias if learned else np.asarray(bias))
