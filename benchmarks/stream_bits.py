"""Writes mask bits to standard output indefinitely, for a statistical test suite.

python -m benchmarks.stream_bits one-key | RNG_test stdin8 -tlmax 8GB
"""

import argparse
import itertools
import signal
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxdrop

CHUNK_BITS = 2**24  # Mask bits for each write.


def generate_single_key_bits(index: Array) -> Array:
    """Returns the next row of one mask of 2^40 elements, which XLA never fully materializes."""
    mask = jaxdrop.keep_mask(jax.random.key(0), (2**16, CHUNK_BITS), 0.5)
    return lax.dynamic_index_in_dim(mask, index)


def generate_interleaved_seed_bits(index: Array) -> Array:
    """Returns the masks of the next 64 consecutive seeds, interleaved bit by bit."""

    def generate_mask(seed: Array) -> Array:
        return jaxdrop.keep_mask(jax.random.key(seed), CHUNK_BITS // 64, 0.5)

    return jax.vmap(generate_mask, out_axes=1)(64 * index + jnp.arange(64))


def generate_attention_bits(index: Array) -> Array:
    """Returns the attention mask of the next seed, for 16 heads over 1,024 tokens."""
    return jaxdrop.attention_keep_mask(jax.random.key(index), (16, 1024, 1024), 0.5)


STREAMS: dict[str, Callable[[Array], Array]] = {
    "one-key": generate_single_key_bits,
    "seeds": generate_interleaved_seed_bits,
    "attention": generate_attention_bits,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stream", choices=STREAMS)
    generate_bits = jax.jit(STREAMS[parser.parse_args().stream])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Exit silently when the reader closes the pipe.
    for index in itertools.count():
        sys.stdout.buffer.write(np.packbits(generate_bits(index)).tobytes())


if __name__ == "__main__":
    main()
