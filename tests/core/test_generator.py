"""The masks for given keys, against pinned values and the NumPy reference."""

import jax
import numpy as np
import pytest

import jaxdrop
from tests import reference
from tests.helpers import PRNG_IMPLEMENTATIONS, assert_same, make_key
from tests.variants.cases import also_optimized


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([0, 0], "2bb0452e4058e9fa"),
        ([0, 1], "7b5aaa282b3bc742"),
        ([7], "b9924c0ece5c2482"),
        ([1, 2, 3, 4294967295], "a2ac6b054908bd61"),
    ],
)
@also_optimized
def test_masks_match_the_released_values(words, expected):
    mask = jaxdrop.keep_mask(np.array(words, np.uint32), (8, 8), 0.5)
    assert np.packbits(mask).tobytes().hex() == expected


@pytest.mark.parametrize("kind", PRNG_IMPLEMENTATIONS)
@also_optimized
def test_typed_and_legacy_keys_match_the_reference(kind):
    typed = jax.random.key(5, impl=kind)
    for k in (typed, jax.random.PRNGKey(5, impl=kind)):
        assert_same(
            jaxdrop.keep_mask(k, (3, 5, 7), 0.3),
            reference.draw_reference_mask(typed, (3, 5, 7), 0.3),
        )


@pytest.mark.parametrize(
    ("shape", "start"),
    [
        ((2**17 + 1, 2**15), (2**17 - 1, 2**15 - 128)),
        ((100_003, 99_991), (42_953, 53_700)),  # 2^32 falls inside this window.
        ((1_000_003, 999_983, 211), (999_999, 777_777, 0)),
    ],
)
@also_optimized
def test_indices_beyond_32_bits_match_the_reference(shape, start):
    sizes = (2,) * (len(shape) - 1) + (128,)
    window = tuple(slice(first, first + size) for first, size in zip(start, sizes, strict=True))
    # XLA fuses the slice into the generator, so the full mask is never materialized.
    mask = jax.jit(lambda k: jaxdrop.keep_mask(k, shape, 0.5)[window])(make_key())
    indices = np.ravel_multi_index(tuple(np.mgrid[window]), shape)
    assert indices.min() < 2**32 < indices.max() or len(shape) == 3
    assert_same(mask, reference.threshold_bits(reference.hash_key(make_key(), indices), 0.5))
