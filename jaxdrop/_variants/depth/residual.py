"""Adds a branch's result to its input, running the branch on as few examples as it can."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdrop._core.arguments import describe_value
from jaxdrop._core.noise import apply_affine
from jaxdrop._variants.depth.mask import compute_max_kept
from jaxdrop._variants.depth.rows import RowOrder, count_shards
from jaxdrop._variants.depth.switch import TracedBranch, switch

State = Mapping[tuple[Any, ...], Any]  # Variables, by path.

# A traced rate is rounded down to one of these, which sets the branch's batch size.
_RATE_BUCKETS = tuple(tenths / 10 for tenths in range(11))
# Below this rate, a run-time conditional around one example costs more than it saves.
_MIN_SWITCH_RATE = 0.2
# A conditional keeps all the weights and their gradients live at once. That costs more than it
# saves for a batch up to this size, if the weights are this many times as large as the batch.
_SMALL_BATCH_SIZE, _WEIGHT_SIZE_RATIO = 4, 16


class Branch(NamedTuple):
    """A residual branch that may have state, such as a batch norm's."""

    # (x, batched arrays) -> (result, the entries of the state that the call changed or added)
    call: Callable[[Array, list[Array]], tuple[Any, State]]
    state: State


class Residual(NamedTuple):
    """The sum `x + mask * scale * branch(x, batched)`."""

    name: str
    branch: Branch
    x: Array
    batched: list[Array]
    axis: int | None
    mask: Array  # It has the same rank as `x`.
    scale: Array

    def run_all(self) -> tuple[Array, State]:
        """Runs the branch on every example, and returns the sum and the state updates."""
        result, updates = self._call_branch(self.x, self.batched)
        return _add_residual(self.x, result, self.mask, self.scale), updates

    def run_kept(self, rate: float | Array) -> tuple[Array, State]:
        """As `run_all`, but skips the examples that any mask drawn at `rate` must drop."""
        size = self.mask.size
        if self.axis is None or size == 1:
            return self._run_all_or_none(rate)
        shard_count = count_shards(self.x, self.axis)
        order = _sort_rows(shard_count, self.mask)

        def make_run(count: int) -> Callable[[], tuple[Array, State]]:
            is_all = count == size // shard_count
            return self.run_all if is_all else functools.partial(self._run_subset, order, count)

        if isinstance(rate, float):
            count = compute_max_kept(size, shard_count, rate)
            return make_run(count)() if count else self._run_none(())
        # Maps each count to the lowest rate that keeps at most that many. The switch index depends
        # on the rate and not on the mask, so that it stays unbatched under a `vmap` over keys.
        buckets = {compute_max_kept(size, shard_count, r): r for r in reversed(_RATE_BUCKETS)}
        is_below = jnp.asarray(rate, np.float32) < np.array(list(buckets.values()), np.float32)
        index = is_below.sum(dtype=np.int32)
        return self._run_switch(index, list(map(make_run, buckets))[1:], shard_count)

    def _run_all_or_none(self, rate: float | Array) -> tuple[Array, State]:
        if isinstance(rate, float) and rate == 1:
            return self._run_none(())
        if isinstance(rate, float) and rate < _MIN_SWITCH_RATE and self.axis is not None:
            return self.run_all()
        if isinstance(self.mask, Tracer):
            return self._run_switch(self.mask.any().astype(np.int32), [self.run_all], 1)
        return self.run_all() if self.mask.any() else self._run_none(())

    def _run_switch(
        self, index: Array, runs: list[Callable[[], tuple[Array, State]]], shard_count: int
    ) -> tuple[Array, State]:
        """Returns the result of `runs[index - 1]`, or skips the branch if `index` is 0."""
        full = TracedBranch.trace(runs[-1])
        if self._is_full_batch_cheaper(full):
            return self.run_all()
        changed = [path for path in full.output_shapes[1] if path in self.branch.state]
        run_none = functools.partial(self._run_none, changed)
        cases = [*map(TracedBranch.trace, (run_none, *runs[:-1])), full]
        first, *others = (
            jax.tree.map(lambda x: (x.shape, x.dtype), case.output_shapes) for case in cases
        )
        if any(other != first for other in others):
            return self.run_all()  # The branch adds state, such as a sown value, so it must run.
        return switch(index, cases, shard_count)

    def _is_full_batch_cheaper(self, full: TracedBranch) -> bool:
        """Returns whether running `full` is cheaper than a switch, and changes no statistics."""
        updates = jax.tree.leaves(full.output_shapes[1])
        return (
            self.axis is not None
            and self.mask.size <= _SMALL_BATCH_SIZE
            and sum(map(np.size, full.operands)) > _WEIGHT_SIZE_RATIO * self.x.size
            and not any(jnp.issubdtype(update.dtype, jnp.inexact) for update in updates)
        )

    def _run_none(self, paths: Any) -> tuple[Array, State]:
        zero = jnp.zeros((), self.x.dtype)
        unchanged = {path: self.branch.state[path] for path in paths}
        return _add_residual(self.x, zero, self.mask, self.scale), unchanged

    def _run_subset(self, order: RowOrder, count: int) -> tuple[Array, State]:
        assert self.axis is not None
        axis, size = self.axis, self.mask.size

        def call_on_rows(order: RowOrder, count: int) -> tuple[Array, State]:
            gather = order.gather_rows
            batched = [gather(a, 0, count) if len(a) == size else a for a in self.batched]
            return self._call_branch(gather(self.x, axis, count), batched)

        row_count = count * len(order.inverse_permutation)
        try:
            result, updates = call_on_rows(order, count)
            has_lower_rank = any(len(a) == size and a.ndim < self.x.ndim for a in self.batched)
            if row_count == 1 and has_lower_rank:
                # A single row broadcasts along any axis, which would hide a missing batch axis.
                row_count = size + 1
                repeated = order._replace(permutation=jnp.zeros((1, row_count), np.int32))
                jax.eval_shape(lambda: call_on_rows(repeated, row_count))
        except (TypeError, ValueError) as error:
            error.add_note(
                f"{self.name} gave the branch {row_count} rows instead of {size}. The branch "
                "must read the batch size from its input. Pass every other array with a row for "
                "each example through `batched`, and no array without such rows."
            )
            raise
        result = order.scatter_rows(result, axis)
        return _add_residual(self.x, result, self.mask, self.scale), updates

    def _call_branch(self, x: Array, batched: list[Array]) -> tuple[Array, State]:
        result, updates = self.branch.call(x, batched)
        is_array = isinstance(result, Array | np.ndarray)
        if not is_array or result.shape != x.shape or result.dtype.kind == "c" != x.dtype.kind:
            raise ValueError(
                f"{self.name}: the branch returned {describe_value(result)} for "
                f"{describe_value(x)}. It must return one array like its input, to be added to it. "
                "For a jaxdrop result, return its .output."
            )
        return jnp.asarray(result), updates


@functools.partial(jax.jit, static_argnums=0)
def _sort_rows(shard_count: int, mask: Array) -> RowOrder:
    return RowOrder.from_mask(jnp.squeeze(mask), shard_count)


@jax.jit
def _add_residual(x: Array, result: Array, mask: Array, scale: Array) -> Array:
    # `0 * scale` propagates an invalid rate's NaN to the output.
    return apply_affine(lambda x, y: x + jnp.where(mask, y * scale, 0 * scale), x, result)
