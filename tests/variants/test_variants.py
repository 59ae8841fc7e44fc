"""Tests specific to each variant."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from scipy import ndimage, special, stats

import jaxdrop
from jaxdrop._core.noise import bits_to_normal, bits_to_odds
from tests import reference
from tests.helpers import (
    assert_close,
    assert_same,
    find_collectives,
    make_cpu_mesh,
    make_data,
    make_key,
    to_double_precision,
)
from tests.variants.cases import also_optimized

LOG_SPACED_INTEGERS = np.unique(np.geomspace(1, 2**31 - 1, 20_000).astype(np.int64) - 1)


@pytest.mark.parametrize(
    ("convert", "quantile"),
    [(bits_to_normal, special.ndtri), (lambda bits: jnp.log(bits_to_odds(bits)), special.logit)],
    ids=["normal", "logistic"],
)
@also_optimized
def test_noise_is_the_inverse_cdf_to_the_ends_of_both_tails(convert, quantile):
    signed = np.concatenate([LOG_SPACED_INTEGERS, -1 - LOG_SPACED_INTEGERS])
    expected = -np.sign(signed + 0.5) * quantile(np.abs(signed + 0.5) / 2**32)
    assert_close(jax.jit(convert)(signed.astype(np.uint32)), expected, 1e-5)


def test_gaussian_noise_is_normal_and_independent():
    noise = to_double_precision(jaxdrop.gaussian_noise(make_key(), jnp.zeros(2**22), 2.0).noise) / 2
    assert stats.kstest(noise[: 2**18], "norm").pvalue > 1e-3
    for limit in (2, 3, 4, 4.5):
        tail_count = int((np.abs(noise) > limit).sum())
        assert stats.binomtest(tail_count, noise.size, 2 * special.ndtr(-limit)).pvalue > 1e-3
    assert abs(np.corrcoef(noise[1:] ** 2, noise[:-1] ** 2)[0, 1]) < 4 / 2**11


@also_optimized
def test_draws_match_the_released_values():
    x = jnp.ones((1, 12, 1))
    assert_close(
        jaxdrop.gaussian_noise(make_key(), jnp.zeros(3), 1.0).noise,
        np.array([0.519822, 1.327035, -0.59555]),
        1e-5,
    )
    assert_close(
        jaxdrop.concrete_dropout(make_key(), jnp.ones(3), 0.5, temperature=1).mask,
        np.array([0.301593, 0.092248, 0.724262]),
        1e-5,
    )
    assert jaxdrop.drop_block(make_key(), x, 0.5, block_size=3).mask.ravel().astype(
        int
    ).tolist() == [
        1,
        0,
        0,
        0,
        1,
        0,
        0,
        0,
        1,
        1,
        1,
        1,
    ]
    assert jaxdrop.token_dropout(make_key(), x, 0.5).indices.tolist() == [[0, 1, 3, 4, 5, 9]]
    masks = jaxdrop.drop_connect(make_key(), [jnp.ones((4, 8))] * 2, 0.5).mask
    assert np.packbits(masks).tobytes().hex() == "79f0b95d51b76eb2"
    assert (
        np.packbits(jaxdrop.attention_keep_mask(make_key(), (2, 2, 4, 4), 0.5)).tobytes().hex()
        == "0e25b93a9e7ec8e3"
    )


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_mean_and_variance_match_the_formulas(rate):
    x = make_data((1000, 500))
    alpha = to_double_precision(jaxdrop.alpha_dropout(make_key(), x, rate).output)
    assert (alpha.mean(), alpha.var()) == pytest.approx((0, 1), abs=0.01)
    noise = to_double_precision(jaxdrop.gaussian_dropout(make_key(), x, rate).noise)
    assert (noise.mean(), noise.var()) == pytest.approx((1, rate / (1 - rate)), rel=0.01)
    soft = to_double_precision(jaxdrop.concrete_dropout(make_key(), x, rate, temperature=0.5).mask)[
        :100
    ].ravel()
    uniform = special.expit(special.logit(1 - soft) * 0.5 - special.logit(rate))
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("function", [jaxdrop.alpha_dropout, jaxdrop.gaussian_dropout])
@pytest.mark.parametrize("rate", [1.0, 1 - 1e-9])
def test_rate_1_is_rejected_where_the_formula_is_undefined(function, rate):
    with pytest.raises(ValueError, match=r"rate must be in \[0, 1\), got 1"):
        function(make_key(), 1.0, rate)
    assert np.isnan(jax.jit(function)(make_key(), 1.0, rate).output)


def test_alpha_dropout_replaces_a_dropped_nan_using_saturation():
    output, mask = jaxdrop.alpha_dropout(make_key(), jnp.full(50, jnp.nan), 0.5, saturation=-2)
    assert_close(output[~mask], np.full((~mask).sum(), -1 / np.sqrt(1.5)))


def test_concrete_dropout_at_rate_1_has_zero_output_and_gradient():
    def compute_total(x, rate):
        return jaxdrop.concrete_dropout(make_key(), x, rate).output.sum()

    assert_same(jax.value_and_grad(compute_total, (0, 1))(jnp.ones(5), 1.0), (0, (np.zeros(5), 0)))
    assert compute_total(jnp.full(5, jnp.nan), 1.0) == 0


@pytest.mark.parametrize("temperature", [0.01, 0.1, 0.3, 2 / 3, 3])
@also_optimized
def test_the_concrete_mask_and_its_derivatives_follow_the_paper(temperature):
    def mask(rate):
        return jaxdrop.concrete_dropout(
            make_key(), jnp.ones(5000), rate, temperature=temperature
        ).mask

    compute_total = lambda rate: mask(rate).sum()  # noqa: E731
    derivatives = jax.jit(
        lambda r: (mask(r), jax.grad(compute_total)(r), jax.grad(jax.grad(compute_total))(r))
    )
    logits = -special.logit((reference.draw_bits(make_key(), (5000,)) + 0.5) / 2**32)
    for rate in (2.0**-10, 0.25, 0.875):
        soft = special.expit(-(special.logit(rate) + logits) / temperature)
        scale = 1 / (temperature * rate * (1 - rate))
        first = -soft * (1 - soft) * scale
        second = first * scale * (2 * soft - 1 - temperature * (1 - 2 * rate))
        actual = derivatives(rate)
        np.testing.assert_allclose(actual[0], soft, rtol=2e-6 / min(temperature, 1), atol=1e-30)
        for derivative, terms in zip(actual[1:], (first, second), strict=True):
            assert abs(float(derivative) - terms.sum()) <= 1e-3 * np.abs(terms).sum()


@pytest.mark.parametrize("temperature", [2 / 3, 1, 3])
@pytest.mark.parametrize("rate", [2.0**-20, 2.0**-40])
def test_concrete_gradient_is_accurate_at_a_small_rate(rate, temperature):
    def compute_total(rate):
        x = jnp.ones(5000)
        return jaxdrop.concrete_dropout(make_key(), x, rate, temperature=temperature).mask.sum()

    logits = -special.logit((reference.draw_bits(make_key(), (5000,)) + 0.5) / 2**32)
    z = (special.logit(rate) + logits) / temperature
    expected = -(special.expit(z) * special.expit(-z)).sum() / (temperature * rate * (1 - rate))
    np.testing.assert_allclose(jax.grad(compute_total)(rate), expected, rtol=1e-4)


def test_concrete_regularizer_matches_the_formula():
    weights = make_data((3, 3, 5, 7))

    def regularize(rate, weights=weights, num_inputs=5):
        return jaxdrop.concrete_regularizer(
            weights, rate, weight_scale=0.1, dropout_scale=2, num_inputs=num_inputs
        )

    squares = np.sum(to_double_precision(weights) ** 2)
    entropy = stats.entropy([0.2, 0.8])
    assert_close(regularize(0.2), 0.1 * squares / 0.8 - 10 * entropy, 1e-5)
    assert_close(regularize(0.2, num_inputs=45), 0.1 * squares / 0.8 - 90 * entropy, 1e-5)
    assert_close(jax.grad(regularize)(0.2), 0.1 * squares / 0.64 + 10 * np.log(0.25), 1e-5)
    assert_close(jax.grad(regularize)(0.0), 0.1 * squares, 1e-5)
    assert_close(
        regularize(0.2, weights.reshape(45, 7), None), 0.1 * squares / 0.8 - 90 * entropy, 1e-5
    )
    for shape in [(315,), (45, 1, 7), weights.shape]:
        with pytest.raises(ValueError, match="num_inputs is required for weights of shape"):
            regularize(0.2, weights.reshape(shape), None)


@pytest.mark.parametrize("temperature", [0.1, 1, 3])
def test_the_concrete_gradient_at_rate_0_is_the_limit_or_0_if_that_is_infinite(temperature):
    def compute_sum(rate):
        return jaxdrop.concrete_dropout(make_key(), jnp.ones(50), rate, temperature=temperature)[
            0
        ].sum()

    bits_to_odds = 2**32 / (reference.draw_bits(make_key(), (50,)) + 0.5) - 1
    outputs = 1 / (1 + (bits_to_odds * 1e-10) ** (1 / temperature)) / (1 - 1e-10)
    expected = (outputs - 1).sum() / 1e-10 if temperature <= 1 else 0
    assert_close(jax.jit(jax.value_and_grad(compute_sum))(0.0), (50, expected), 1e-4)


@pytest.mark.parametrize(
    ("function", "options", "shape"),
    [
        (jaxdrop.spatial_dropout, {"channel_axis": 1}, (5, 6, 1)),
        (jaxdrop.spatial_dropout, {"channel_axis": -3, "batch_axis": None}, (5, 1, 1)),
        (jaxdrop.spatial_dropout, {"batch_axis": np.int64(1)}, (1, 6, 7)),
        (jaxdrop.drop_path, {}, (5, 1, 1)),
        (jaxdrop.drop_path, {"batch_axis": None}, (1, 1, 1)),
    ],
)
def test_mask_shape_follows_the_axis_arguments(function, options, shape):
    mask = function(make_key(), jnp.ones((5, 6, 7)), 0.5, **options).mask
    assert_same(mask, reference.draw_reference_mask(make_key(), shape, 0.5))


@pytest.mark.parametrize(
    ("sizes", "block"),
    [
        ((7, 7), 7),
        pytest.param((14, 14), 7, marks=pytest.mark.slow),
        pytest.param((9, 20), (4, 2), marks=pytest.mark.slow),
        ((50,), 6),
        ((5, 6, 7), 3),
        ((4, 9), 6),
        ((5,), 1),
    ],
)
def test_drop_block_drops_whole_blocks_at_the_requested_rate(sizes, block):
    function = jax.jit(
        lambda x, rate: jaxdrop.drop_block(make_key(), x, rate, block_size=block).mask
    )
    element = np.ones((1, *np.minimum(block, sizes), 1))
    for rate in (0.001, 0.1, 0.6, 0.97):
        dropped = ~np.asarray(function(jnp.ones((100, *sizes, 100)), rate))
        per_map = dropped.mean(tuple(range(1, 1 + len(sizes))))
        assert abs(per_map.mean() - rate) < 4 * per_map.std() / 100
        assert_same(ndimage.binary_opening(dropped[:9], element), dropped[:9])
        assert_same(
            jaxdrop.drop_block(make_key(), np.ones((9, *sizes, 100)), rate, block_size=block).mask,
            ~dropped[:9],
        )


@pytest.mark.parametrize(
    ("shape", "channel_axis", "block"),
    [
        ((3, 9, 11, 5), 3, (1, 4, 3, 1)),
        ((3, 5, 9, 11), 1, (1, 1, 4, 3)),
        ((2, 6, 3, 5, 7), 2, (1, 2, 1, 1, 3)),
        ((3, 9, 5), 2, (1, 1, 1)),
    ],
)
@also_optimized
def test_drop_block_dilates_the_lowest_draws_of_the_reference(shape, channel_axis, block):
    sides = np.delete(block, [0, channel_axis])
    mask = jaxdrop.drop_block(
        make_key(), jnp.ones(shape), 0.3, block_size=sides, channel_axis=channel_axis
    ).mask
    bits = reference.draw_bits(make_key(), tuple(np.subtract(shape, block) + 1))
    padded = np.pad(bits, [(side - 1, side - 1) for side in block], constant_values=2**32)
    window_min = np.lib.stride_tricks.sliding_window_view(padded, block).reshape(*shape, -1).min(-1)
    assert window_min[~np.asarray(mask)].max() < window_min[np.asarray(mask)].min()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (jaxdrop.spatial_dropout, r" xor\("),
        (jaxdrop.dropout, r"u32\[4\]\S* xor\("),
        (jaxdrop.drop_connect, r"u32\[(1,)?4\]\S* xor\("),
    ],
)
@also_optimized
def test_no_seed_or_shared_mask_is_computed_again_for_each_element(function, pattern):
    output = jax.jit(lambda key, x: function(key, x, 0.1).output)
    text = output.lower(make_key(), jnp.ones((4, 16, 16, 64))).compile().as_text()
    data_kernels = [kernel for kernel in text.split("\n\n") if "f32[4,16,16,64]" in kernel]
    assert re.search(pattern, text)
    assert data_kernels and not any(re.search(pattern, kernel) for kernel in data_kernels)


def test_drop_block_needs_no_collective_with_in_shardings():
    def compute_output(x):
        return jaxdrop.drop_block(make_key(), x, 0.3, block_size=3).output

    x, sharding = (
        make_data((4, 6, 6, 8)),
        jax.NamedSharding(make_cpu_mesh("Auto"), P("a", None, None, "b")),
    )
    compiled = jax.jit(compute_output, in_shardings=sharding).lower(np.asarray(x)).compile()
    assert not find_collectives(compiled)
    assert_same(compiled(np.asarray(x)), compute_output(x))


def test_drop_block_with_channels_first_and_no_batch():
    options = {"block_size": [3, 2], "channel_axis": 0, "batch_axis": None}
    dropped = ~np.asarray(jaxdrop.drop_block(make_key(), jnp.ones((99, 8, 8)), 0.3, **options).mask)
    assert dropped.mean() == pytest.approx(0.3, abs=0.05)
    assert_same(ndimage.binary_opening(dropped, np.ones((1, 3, 2))), dropped)


def test_zoneout_routes_each_gradient_to_one_state_and_broadcasts_old():
    new = make_data((50,), jnp.bfloat16)
    output, vjp_fn, mask = jax.vjp(
        lambda *s: jaxdrop.zoneout(make_key(), *s, 0.5), new, 7.0, has_aux=True
    )
    assert output.dtype == new.dtype
    assert_same(
        (output, *vjp_fn(jnp.ones_like(new))),
        (np.where(mask, to_double_precision(new), 7), mask, (~mask).sum()),
    )
    assert_same(jaxdrop.zoneout(make_key(), jnp.nan, 7.0, 1.0).output, 7)
    assert_same(jaxdrop.zoneout(None, jnp.nan, 7.0, 1.0, deterministic=True).output, 7)


@pytest.mark.parametrize(
    ("length", "rate", "kept"),
    [
        (10, 0.1, 9),
        (10, 0.7, 3),
        (10, np.float32(0.3), 7),
        (7, 0.5, 3),
        (9, 1, 1),
        (9, 0, 9),
        (0, 0.5, 0),
    ],
)
def test_token_dropout_keeps_the_prefix_and_an_exact_count_in_order(length, rate, kept):
    x = make_data((3, 2 + length, 4), jnp.bfloat16)
    output, indices = jaxdrop.token_dropout(make_key(), x, rate, axis=-2, num_prefix=2)
    assert (indices.shape, indices.dtype, output.dtype) == ((3, 2 + kept), np.int32, x.dtype)
    assert (indices[:, :2] == np.array([[0, 1]])).all() and (np.diff(indices) > 0).all()
    assert_same(
        output, np.take_along_axis(to_double_precision(x), np.asarray(indices)[..., None], 1)
    )


@pytest.mark.parametrize(
    ("length", "rate", "expected"),
    [
        (1001, 0.001, 999),
        (100_001, 0.1, 90_000),
        (2**20, 0.5, 2**19),
        (10**9 + 1, 0.1, 9 * 10**8),
        (10**6, np.float32(0.3), 700_000),
        (1000, 0.3 + 2e-7, 700),
        (1000, 0.3 + 2e-6, 699),
        (1369, np.float32(1 - 500 / 1369), 500),
        (10_000, np.float32(1 - 1001 / 10_000), 1001),
        (3 * 2**20, 1 / 3, 2**21),
    ],
)
def test_the_token_count_is_exact_for_long_sequences_and_rounded_rates(length, rate, expected):
    x = jax.ShapeDtypeStruct((1, length), np.int8)
    result = jax.eval_shape(lambda x: jaxdrop.token_dropout(make_key(), x, rate), x)
    assert result.output.shape == (1, expected)


def test_token_dropout_draws_every_subset_equally_often():
    ids = jnp.tile(2 ** jnp.arange(6), (20_000, 1))
    _, counts = np.unique(
        jaxdrop.token_dropout(make_key(), ids, 0.5).output.sum(1), return_counts=True
    )
    assert len(counts) == 20
    assert stats.chisquare(counts).pvalue > 1e-3


def test_token_dropout_under_transforms():
    x, keys = make_data((4, 10, 6)), jax.random.split(make_key(), 4)
    result = jaxdrop.token_dropout(make_key(), x, 0.5)
    scheduled = jax.jit(
        lambda x: jaxdrop.token_dropout(make_key(), x, lambda t: jnp.float32(t) / 8, step=4)
    )
    assert_same(scheduled(x), result)
    gradient = jax.grad(lambda x: jax.checkpoint(scheduled)(x).output.sum())(x)
    assert_same(gradient[..., 0], np.eye(10)[result.indices].sum(1))
    drop_tokens = lambda k, x: jaxdrop.token_dropout(k, x, 0.5, axis=0)  # noqa: E731
    assert_same(
        jax.vmap(drop_tokens)(keys, x).indices,
        np.stack([drop_tokens(*p).indices for p in zip(keys, x, strict=True)]),
    )
    assert_same(
        jaxdrop.token_dropout(None, x, 0.5, deterministic=True), (x, np.tile(np.arange(10), (4, 1)))
    )
    with pytest.raises(TypeError, match="one is traced"):
        jax.jit(jaxdrop.token_dropout)(make_key(), x, 0.5)
    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(lambda k: (drop_tokens(k, x), drop_tokens(k, x)))(make_key())


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_token_dropout_on_a_mesh_needs_no_collective(kind):
    def compute_vjp(x):
        output, vjp_fn = jax.vjp(lambda x: jaxdrop.token_dropout(make_key(), x, 0.5).output, x)
        return output, vjp_fn(output)

    x = np.asarray(make_data((4, 10, 6)))
    with jax.set_mesh(make_cpu_mesh(kind)):
        sharded = jax.device_put(x, P("a", None, "b"))
        compiled = jax.jit(compute_vjp).lower(sharded).compile()
        results = compiled(sharded)
    assert_same(results, compute_vjp(x))
    assert not find_collectives(compiled)


PARAMS = {
    "a": {"kernel": np.ones((40, 40)), "bias": np.ones(40)},
    "b": np.ones((40, 40)),
    "ids": np.ones((2, 2), int),
}


def test_drop_connect_chooses_matrices_and_draws_each_independently():
    output, mask = jaxdrop.drop_connect(make_key(), PARAMS, 0.5)
    assert output["ids"] is PARAMS["ids"] and output["a"]["bias"] is PARAMS["a"]["bias"]
    assert mask["ids"] is mask["a"]["bias"] is None
    assert np.mean(mask["a"]["kernel"] == mask["b"]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    "select",
    [lambda path, leaf: path in ("a/kernel", "a/bias"), {"a": True, "b": False, "ids": False}],
)
def test_select(select):
    noise = jaxdrop.weight_noise(make_key(), PARAMS, 0.5, select=select).noise
    assert noise["b"] is None and noise["a"]["bias"].shape == (40,)
    assert_same(
        noise["a"]["kernel"], jaxdrop.weight_noise(make_key(), PARAMS, 0.5).noise["a"]["kernel"]
    )


@pytest.mark.parametrize("select", [None, False, lambda path, leaf: path == "kernel"])
def test_selecting_nothing_is_an_error(select):
    with pytest.raises(ValueError, match=r"chooses none.*\['a/bias'\]"):
        jaxdrop.drop_connect(make_key(), {"a": {"bias": np.ones((2, 2))}}, 0.5, select=select)


@pytest.mark.parametrize("function", [jaxdrop.drop_connect, jaxdrop.weight_noise])
def test_biases_and_norms_are_spared_at_any_rank(function):
    spared = "query/bias LayerNorm_0/scale norm/offset bn/gamma bn/beta linear/b rnn/bias_hh_l0"
    spared += " rel_pos_bias norm1/weight input_layernorm.weight ln_f/weight"
    chosen = "query/kernel embed/embedding linear/w lora_b b PreNorm_0/kernel bias_net/kernel"
    chosen += " norm/dense/weight upscale kiln/weight"
    params = dict.fromkeys(f"{spared} {chosen}".split(), jnp.ones((3, 2, 2)))
    params["linear/b"] = jnp.ones((3, 2))
    noise = function(make_key(), params, 0.5)[1]
    assert {path for path in params if noise[path] is not None} == set(chosen.split())


def test_a_tree_of_booleans_may_be_callable():
    params = jax.tree_util.Partial(jnp.dot, jnp.ones(9), jnp.ones(9))
    select = jax.tree_util.Partial(jnp.dot, False, True)
    first, second = jaxdrop.drop_connect(make_key(), params, 0.5, select=select).mask.args
    assert first is None and second.shape == (9,)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (jaxdrop.spatial_dropout, {"channel_axis": 0}, "one axis.*batch_axis=None"),
        (jaxdrop.spatial_dropout, {"channel_axis": 3}, "channel_axis has axis 3"),
        (jaxdrop.drop_path, {"batch_axis": (0, 1)}, "batch_axis must be one axis"),
        (jaxdrop.drop_block, {"block_size": 0}, "block_size cannot be 0"),
        (jaxdrop.drop_block, {"block_size": (2, 2)}, "each of the 1 spatial axes"),
        (jaxdrop.drop_block, {"block_size": {1: 2}}, "block_size must be static integers"),
        (jaxdrop.token_dropout, {"num_prefix": 4}, "num_prefix=4 exceeds"),
        (jaxdrop.token_dropout, {"num_prefix": -1}, "num_prefix cannot be -1"),
        (jaxdrop.concrete_dropout, {"temperature": 0}, "temperature cannot be 0.*above 0"),
        (jaxdrop.alpha_dropout, {"saturation": np.nan}, "saturation cannot be nan"),
        (jaxdrop.drop_connect, {"select": {"w": True}}, "select does not fit"),
        (jaxdrop.drop_connect, {"select": "kernel"}, "select's choice.*'kernel'"),
        (lambda k, x, r: jaxdrop.zoneout(k, x, x[:, :2], r), {}, r"old, float32\[2, 2, 4\]"),
        (lambda k, x, r: jaxdrop.drop_block(k, x[0], r, block_size=2), {}, "has 0 axes"),
    ],
)
def test_invalid_arguments_raise(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(make_key(), jnp.ones((2, 3, 4)), 0.1, **options)


def test_results_print_on_one_line():
    result = jaxdrop.Masked(jnp.ones((2, 4)), jnp.arange(4) < 3)
    assert repr(result) == "Masked(output=<float32[2, 4]>, mask=<bool[4], 75.0% kept>)"
    assert (
        repr(jaxdrop.Noisy([1, 2], None))
        == "Noisy(output=<tree of 2 leaves>, noise=<tree of 0 leaves>)"
    )
