"""A NumPy implementation of the generator, in 64-bit integers and independent of jaxdrop's code."""

import math

import jax
import numpy as np

LOW_32_BITS = np.uint64(2**32 - 1)
GOLDEN_RATIO_32 = 0x9E3779B1
SHIFTS = (17, 11, 15)
MULTIPLIERS = (0xED5AD4BB, 0xAC4C1B51, 0x31848BAB)


def mix_bits(x, word, i):
    return ((x ^ (x >> np.uint64(SHIFTS[i])) ^ word) * np.uint64(MULTIPLIERS[i])) & LOW_32_BITS


def derive_seed(key):
    words = np.arange(1, 5, dtype=np.uint64) * np.uint64(GOLDEN_RATIO_32) & LOW_32_BITS
    for word in np.asarray(jax.random.key_data(key), np.uint64):
        for i in range(3):
            words = mix_bits(words, word if i == 0 else np.uint64(0), i)
    return words


def hash_key(key, indices):
    return hash_seed(derive_seed(key), indices)


def hash_seed(words, indices):
    indices = np.asarray(indices, np.uint64)
    high, low = indices >> np.uint64(32), indices & LOW_32_BITS
    factors = (GOLDEN_RATIO_32, *MULTIPLIERS)
    w = [word ^ (high * np.uint64(m) & LOW_32_BITS) for word, m in zip(words, factors, strict=True)]
    start = (low * np.uint64(GOLDEN_RATIO_32) + w[0]) & LOW_32_BITS
    middle = mix_bits(mix_bits(start, w[1], 0), w[2], 1)
    return mix_bits((middle + start) & LOW_32_BITS, w[3], 2)


def draw_bits(key, shape):
    return hash_key(key, np.arange(math.prod(shape))).reshape(shape)


def threshold_bits(values, rate):
    return values >= math.floor(float(np.float32(rate)) * 2**32)


def draw_reference_mask(key, shape, rate):
    return threshold_bits(draw_bits(key, shape), rate)


def draw_reference_depth_mask(key, size, rate):
    """Returns the mask of `stochastic_depth`, computed with Python integers and a sort."""
    threshold, start = math.floor(float(np.float32(rate)) * 2**32), int(draw_bits(key, (1,))[0])
    words = derive_seed(key)
    for i in range(3):
        words = mix_bits(words, np.uint64(0), i)
    values, is_kept = hash_seed(words, np.arange(size)), np.empty(size, bool)
    for first in range(0, size, 8):
        for slot, i in enumerate(np.argsort(values[first : first + 8], kind="stable"), first):
            is_kept[first + i] = (start + slot * threshold) >> 32 == (
                start + (slot - 1) * threshold
            ) >> 32
    return is_kept
