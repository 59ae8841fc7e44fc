"""Gathers and scatters the rows of a batch, without communication between devices."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._variants.depth.mask import GROUP_SIZE


def count_shards(x: Array, axis: int) -> int:
    """Returns a number of equal shards of `axis` of `x` such that none spans two devices."""
    size, sharding = x.shape[axis], jax.typeof(x).sharding
    mesh = sharding.mesh
    if (names := sharding.spec[axis]) is not None:
        return math.prod(mesh.shape[n] for n in (names if isinstance(names, tuple) else (names,)))
    if mesh.empty and size % GROUP_SIZE == 0:  # `in_shardings` is not visible while tracing.
        return math.gcd(size // GROUP_SIZE, jax.device_count())
    # XLA may shard the batch over any subset of the automatic axes.
    sizes = [mesh.shape[name] for name in mesh.auto_axes]
    subsets = itertools.product(*((1, n) for n in sizes))
    counts = [count for count in map(math.prod, subsets) if count > 1 and size % count == 0]
    return math.lcm(*([count for count in counts if size % (count * GROUP_SIZE) == 0] or counts))


def split_shards(x: Array, axis: int, shard_count: int) -> Array:
    """Splits `axis` into `(shard_count, -1)`. The first of the two axes keeps the sharding."""
    spec = jax.typeof(x).sharding.spec
    shape = (*x.shape[:axis], shard_count, x.shape[axis] // shard_count, *x.shape[axis + 1 :])
    return _reshape_sharded(x, shape, (*spec[: axis + 1], None, *spec[axis + 1 :]))


def merge_shards(x: Array, axis: int) -> Array:
    """Merges `axis` with the next axis, as the inverse of `split_shards`."""
    spec = jax.typeof(x).sharding.spec
    shape = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return _reshape_sharded(x, shape, (*spec[: axis + 1], *spec[axis + 2 :]))


def _reshape_sharded(x: Array, shape: tuple[int, ...], spec: tuple[Any, ...]) -> Array:
    sharding = jax.typeof(x).sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return lax.reshape(x, shape, out_sharding=sharding)


class RowOrder(NamedTuple):
    """Each shard's row order, with kept rows first. Both arrays are (shard_count, length)."""

    permutation: Array  # The example's index for each sorted index.
    inverse_permutation: Array  # The sorted index of each example.

    @staticmethod
    def from_mask(mask: Array, shard_count: int) -> "RowOrder":
        """Returns the order for a one-dimensional `mask`."""
        kept = split_shards(mask, 0, shard_count)
        permutation = jnp.argsort(~kept, 1, stable=True, dtype=np.int32)
        return RowOrder(permutation, jnp.argsort(permutation, 1, dtype=np.int32))

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def gather_rows(self, x: Array, axis: int, count: int) -> Array:
        """Returns the first `count` rows of each shard of `x`, in permuted order."""
        return _take_rows(x, axis, self.permutation[:, :count])

    @functools.partial(jax.jit, static_argnums=2)
    def scatter_rows(self, rows: Array, axis: int) -> Array:
        """Inverts `gather_rows`. An example that was not gathered gets a copy of another row."""
        count = rows.shape[axis] // len(self.inverse_permutation)
        return _take_rows(rows, axis, jnp.minimum(self.inverse_permutation, count - 1))


def _take_rows(x: Array, axis: int, indices: Array) -> Array:
    sharding, target = jax.typeof(x).sharding, jax.typeof(indices).sharding
    if sharding.spec[axis] != target.spec[0]:
        spec = (*sharding.spec[:axis], target.spec[0], *sharding.spec[axis + 1 :])
        x = jax.sharding.reshard(x, target.update(spec=jax.P(*spec)))
    x = split_shards(x, axis, len(indices))
    indices = jnp.expand_dims(indices, (*range(axis), *range(axis + 2, x.ndim)))
    rows = jnp.take_along_axis(x, indices, axis + 1, mode="promise_in_bounds")
    return merge_shards(rows, axis)
