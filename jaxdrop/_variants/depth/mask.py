"""A mask that keeps each example with probability `1 - rate`, by systematic sampling.

The examples of each group of 8 are shuffled into slots. Slot `j` gets the bits
`start + j * threshold`, modulo 2^32, for one uniform `start`. So each slot's bits are uniform, and
a slot is dropped exactly when the sum wraps: `n * rate` times in any `n` slots in a row, rounded up
or down. Changing any of this changes the released masks.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._core.generator import Grid, derive_substream, generate_bits, hash_indices
from jaxdrop._core.noise import compute_keep_mask, rate_to_threshold

GROUP_SIZE = 8


def draw_balanced_mask(seed: Array, size: int, rate: Array) -> Array:
    """Returns which of `size` examples are kept."""
    start = generate_bits(seed, Grid((1,)))
    return compute_keep_mask(
        start + _assign_slots(derive_substream(seed, 0), size) * rate_to_threshold(rate), rate
    )


def _assign_slots(seed: Array, size: int) -> Array:
    """Returns each example's slot: its group's start index plus the rank of its bits in the group.

    Each example hashes its whole group, so a group that spans two devices needs no collective.
    """
    index = lax.iota(np.uint32, size)
    start = index - index % GROUP_SIZE
    example, peer = index[:, None], start[:, None] + lax.iota(np.uint32, GROUP_SIZE)[None]
    example_bits = hash_indices(list(seed), lambda: example)
    peer_bits = hash_indices(list(seed), lambda: peer)
    is_before = jnp.where(peer_bits == example_bits, peer < example, peer_bits < example_bits)
    return start + jnp.sum(is_before & (peer < size), -1, np.uint32)


def compute_max_kept(size: int, shard_count: int, rate: float) -> int:
    """Returns an upper bound on the kept examples in any of `shard_count` equal shards."""
    limit, length = int(float(np.float32(rate)) * 2**32), size // shard_count

    def count_kept(slots: int) -> int:
        return slots - (slots * limit >> 32)

    def compute_bound(start: int, stop: int) -> int:
        # A group that crosses the shard's boundary may have all its kept examples in this shard.
        head = min(-start % GROUP_SIZE, length)
        tail = 0 if stop == size else min(stop % GROUP_SIZE, length - head)
        per_group = count_kept(GROUP_SIZE)
        return count_kept(length - head - tail) + min(head, per_group) + min(tail, per_group)

    return max(compute_bound(i * length, (i + 1) * length) for i in range(shard_count))
