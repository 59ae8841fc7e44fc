"""Fast statistical tests of the masks, and checks that they reject weak generators.

Each statistic takes `draw(key, shape, rate)` and returns its largest deviation in standard
errors. Over a million lags, an ideal generator reaches about 5.
"""

import math

import jax
import numpy as np
import pytest

import jaxdrop
from tests import reference
from tests.helpers import make_key

MAX_Z_SCORE = 6


def standardize_mask(mask, rate):
    return (np.asarray(mask, float) - (1 - rate)) / np.sqrt(rate * (1 - rate))


def compute_correlation(first, second):
    """Returns the circular correlation at every lag, along every axis, in standard errors."""
    axes = range(first.ndim)
    spectrum = np.fft.rfftn(first) * np.fft.rfftn(second).conj()
    return np.fft.irfftn(spectrum, first.shape, axes) / np.sqrt(first.size)


def measure_rate_error(draw):
    size = 2**24
    errors = []
    for rate in (1e-5, 1e-3, 0.1, 0.5, 0.9, 1 - 1e-5):
        dropped = size - np.count_nonzero(draw(make_key(), (size,), rate))
        errors.append(abs(dropped - size * rate) / np.sqrt(size * rate * (1 - rate)))
    return max(errors)


def measure_autocorrelation(draw):
    maximum = 0
    for shape, rate in [((2**20,), 0.5), ((1024, 1024), 0.1), ((63, 100, 129), 0.3)]:
        mask = standardize_mask(draw(make_key(1), shape, rate), rate)
        lags = compute_correlation(mask, mask)
        lags[np.ix_(*([0, size // 2] for size in shape))] = 0  # These lags count each pair twice.
        maximum = max(maximum, np.abs(lags).max())
    return maximum


def measure_axis_variance(draw):
    """Returns the two-sided deviation of the axis sums' variance from the binomial variance."""
    mask = standardize_mask(draw(make_key(2), (128, 128, 128), 0.1), 0.1)
    sums = [mask.sum(axis) / np.sqrt(128) for axis in range(3)]
    return max(abs((axis_sums**2).mean() - 1) * np.sqrt(axis_sums.size / 2) for axis_sums in sums)


def measure_key_correlation(draw):
    """Returns the largest cross-correlation, at any lag, between the masks of related keys."""
    base = jax.random.key(0, impl="threefry4x32")
    flipped = [np.uint32(np.arange(4) == word) << bit for word in range(4) for bit in (0, 31)]
    pairs = [(base, jax.random.wrap_key_data(words, impl="threefry4x32")) for words in flipped]
    pairs += [(make_key(seed), make_key(seed + 1)) for seed in range(3)]
    pairs += [(make_key(), jax.random.fold_in(make_key(), 0)), tuple(jax.random.split(make_key()))]
    pairs += [(jax.random.fold_in(make_key(), 1), jax.random.fold_in(make_key(), 2))]
    masks = ([standardize_mask(draw(k, (2**16,), 0.5), 0.5) for k in pair] for pair in pairs)
    return max(np.abs(compute_correlation(*pair)).max() for pair in masks)


@pytest.mark.parametrize(
    "statistic",
    [measure_rate_error, measure_autocorrelation, measure_axis_variance, measure_key_correlation],
)
def test_masks_pass_statistical_tests(statistic):
    assert statistic(jaxdrop.keep_mask) < MAX_Z_SCORE


@pytest.mark.parametrize(
    "statistic",
    [measure_rate_error, measure_autocorrelation, measure_axis_variance, measure_key_correlation],
)
@pytest.mark.slow
def test_attention_masks_pass_statistical_tests(statistic):
    def draw(k, shape, rate):
        side = math.isqrt(shape[0])
        weights = (side, side) if len(shape) == 1 else shape
        return jaxdrop.attention_keep_mask(k, (1, *weights), rate).reshape(shape)

    assert statistic(draw) < MAX_Z_SCORE


def test_each_element_is_independent_over_consecutive_seeds():
    masks = jax.vmap(lambda seed: jaxdrop.keep_mask(make_key(seed), (4,), 0.5))(np.arange(2**16))
    masks = standardize_mask(masks, 0.5)
    lags = compute_correlation(masks, masks)
    lags[:: 2**15, ::2] = 0
    assert np.abs(lags).max() < MAX_Z_SCORE


def make_indices(shape):
    return np.arange(np.prod(shape), dtype=np.uint64).reshape(shape)


def draw_with_one_round(k, shape, rate):
    return reference.threshold_bits(
        reference.mix_bits(make_indices(shape), reference.derive_seed(k)[0], 0), rate
    )


def draw_with_key_as_offset(k, shape, rate):
    offset = np.asarray(jax.random.key_data(k), np.uint64).sum() & reference.LOW_32_BITS
    return reference.threshold_bits(
        reference.hash_key(make_key(), make_indices(shape) + offset), rate
    )


def draw_with_eight_bits(k, shape, rate):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8) >= round(rate * 256)


@pytest.mark.parametrize(
    ("statistic", "generator"),
    [
        (measure_autocorrelation, draw_with_one_round),
        (measure_axis_variance, draw_with_one_round),
        (measure_key_correlation, draw_with_key_as_offset),
        (measure_rate_error, draw_with_eight_bits),
    ],
)
def test_weak_generators_are_rejected(statistic, generator):
    assert statistic(generator) > 2 * MAX_Z_SCORE
