"""Runs a pass on one device's shard of the batch, heads and queries, as a separate problem."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.backends.table import BACKENDS
from jaxdrop._attention.problem import (
    Operands,
    Pass,
    Settings,
    get_result_types,
    map_with_layout,
    select_differentiated,
)
from jaxdrop._core.noise import get_working_dtype

MeshAxes = tuple[Any, ...]


@dataclasses.dataclass
class Partitioner:
    """The partitioning of a pass on a mesh. It follows q, as far as the other arrays allow."""

    settings: Settings
    arrays: tuple[Any, ...]  # The global shapes of the pass's arguments.
    axis_sizes: Mapping[Any, int]  # The size of each mesh axis.
    q_spec: tuple[Any, ...]

    def __post_init__(self) -> None:
        operands: Operands = self.arrays[0]
        layout: Any = map_with_layout(lambda layout, _: layout, operands).q
        self.axes: dict[str, MeshAxes] = {
            name: tuple(jax.tree.leaves(entry))
            for name, size, entry in zip(layout, operands.q.shape, self.q_spec, strict=False)
            if name not in "d." and size % self._count_shards(entry) == 0
        }
        backend = BACKENDS[self.settings.implementation or "xla"]
        if "query_offset" not in backend.supports:
            self.axes.pop("t", None)
        self.key_heads, shard_count = operands.k.shape[-2], self._count_shards(self.axes.get("h"))
        if self.key_heads % shard_count == 0:
            self.axes["k"] = self.axes.get("h", ())
        elif shard_count % self.key_heads:  # Otherwise each shard needs just one of the key heads.
            del self.axes["h"]
        self.results = get_result_types(self.settings, *self.arrays)

    def get_specs(self, tree: Any, **axes: MeshAxes) -> Any:
        """Returns the PartitionSpec of each array."""
        axes |= self.axes
        return map_with_layout(
            lambda layout, _: jax.P(*(axes.get(n) or None for n in layout)), tree
        )

    @property
    def result_specs(self) -> Any:
        """The results' specs. Where possible, dK and dV are scattered over the query mesh axes."""
        specs = self.get_specs(self.results)
        kv_len, row_axes = self.arrays[0].k.shape[-3], self.axes.get("t", ())
        if not isinstance(specs, Operands) or kv_len % self._count_shards(row_axes):
            return specs
        scattered = self.get_specs(self.results, s=row_axes)
        return dataclasses.replace(specs, k=scattered.k, v=scattered.v)

    def run_on_shard(self, pass_fn: Pass, operands: Operands, *rest: Any) -> Any:
        """Runs a pass on this device's arrays, inside a mapping over the mesh."""
        results = pass_fn(self.settings, self._localize_operands(operands), *rest)
        if not rest:
            return results

        def localize_inputs(inputs: Operands) -> Operands:
            return select_differentiated(self.settings, self._localize_operands(inputs))

        _, vjp_fn = jax.vjp(localize_inputs, select_differentiated(self.settings, operands))
        gradients, specs = vjp_fn(results)[0], self.get_specs(self.results)
        return jax.tree.map(self._reduce_gradient, gradients, specs, self.result_specs)

    def _localize_operands(self, operands: Operands) -> Operands:
        """Returns the operands with positions and key heads relative to this shard."""
        changes: dict[str, Array] = {}
        row_axes, head_axes = self.axes.get("t"), self.axes.get("h")
        if row_axes:
            _, _, q_len, kv_len = operands.weights_shape
            start = lax.axis_index(row_axes) * q_len
            if (self.settings.left, self.settings.right) != (None, None):
                zero = jnp.zeros((1,) * operands.q.ndim, np.int32)
                offset = zero if operands.query_offset is None else operands.query_offset
                changes["query_offset"] = offset + start
            if operands.query_seq_lengths is not None:
                changes["query_seq_lengths"] = operands.query_seq_lengths - start
            if (bias := operands.relative_bias) is not None:
                size = q_len + kv_len - 1
                bias_start = bias.shape[-1] - size - start
                changes["relative_bias"] = lax.dynamic_slice_in_dim(bias, bias_start, size, -1)
        if head_axes and "k" not in self.axes:
            head = lax.axis_index(head_axes) // (self._count_shards(head_axes) // self.key_heads)
            changes["k"] = lax.dynamic_slice_in_dim(operands.k, head, 1, -2)
            changes["v"] = lax.dynamic_slice_in_dim(operands.v, head, 1, -2)
        return dataclasses.replace(operands, **changes)

    def _reduce_gradient(self, gradient: Array, spec: jax.P, result_spec: jax.P) -> Array:
        """Sums a gradient over the shards that replicate its operand, such as a broadcast bias."""
        dtype, gradient = gradient.dtype, gradient.astype(get_working_dtype(gradient.dtype))
        if spec != result_spec:
            axis = gradient.ndim - 3
            gradient = lax.psum_scatter(
                gradient, self.axes["t"], scatter_dimension=axis, tiled=True
            )
        sum_axes = set(jax.tree.leaves(self.axes)) - set(jax.tree.leaves(tuple(result_spec)))
        return lax.psum(
            gradient, tuple(axis for axis in self.axis_sizes if axis in sum_axes)
        ).astype(dtype)

    def _count_shards(self, entry: Any) -> int:
        return math.prod(self.axis_sizes[axis] for axis in jax.tree.leaves(entry))
