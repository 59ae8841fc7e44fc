"""One tile of the weight matrix, and the loop over a chunk's tiles."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.backends.xla.tiling import Tiling
from jaxdrop._attention.dropout_mask import compute_dropout_mask
from jaxdrop._attention.masking import compute_tile_mask, expand_relative_bias, may_have_empty_rows
from jaxdrop._attention.problem import Operands, Settings, Target
from jaxdrop._attention.spans import Span, Spans, slice_tree
from jaxdrop._core.axes import get_varying_axes, mark_varying
from jaxdrop._core.noise import compute_keep_scale, get_working_dtype

State = TypeVar("State")


@dataclasses.dataclass
class Chunk:
    """The subproblem of some examples and heads. Its `q`, `k` and `v` are (B, H, T, D)."""

    target: Target
    settings: Settings
    operands: Operands
    tiling: Tiling
    indices: np.ndarray | None = None  # The row and column of each tile that may be needed.
    is_needed: Array | None = None  # Which of them are needed, if that is dynamic.
    is_only_chunk: bool = True

    def __post_init__(self) -> None:
        operands, dropout = self.operands, self.operands.dropout
        self.dtype = get_working_dtype(operands.q.dtype)
        self.scale = self.settings.scale if operands.scale is None else operands.scale
        self.dropout_scale = 1.0 if dropout is None else compute_keep_scale(dropout.rate)
        self.k, self.v = self.to_bhtd(operands.k), self.to_bhtd(operands.v)
        # The scale is applied to the queries, unless that would round them to 16 bits.
        is_upcast = self.k.dtype == self.dtype
        self.q = self.to_bhtd(
            operands.q.astype(self.dtype) * self.scale if is_upcast else operands.q
        )
        self.logit_scale = None if is_upcast else self.scale

    def to_bhtd(self, x: Array) -> Array:
        """Transposes (B, T, H, D) to (B, H, T, D). A CPU multiplies in float32, so it upcasts."""
        return x.swapaxes(1, 2).astype(self.dtype if self.target.platform == "cpu" else x.dtype)

    def zero_empty_rows(self, x: Array, is_empty: Array) -> Array:
        """Returns `x` with zeros in the fully masked query rows, which may hold NaN."""
        return jnp.where(is_empty, 0, x) if may_have_empty_rows(self.settings, self.operands) else x

    @property
    def is_one_tile(self) -> bool:
        return self.indices is None

    def get_tile(self, row: Any = 0, column: Any = 0) -> "Tile":
        _, _, q_len, kv_len = self.operands.weights_shape
        rows = Span(row, self.tiling.block_m, q_len)
        columns = Span(column, self.tiling.block_n, kv_len)
        return Tile(self, rows, columns)

    def fold_tiles(self, body: Callable[["Tile", State], State], state: State) -> State:
        """Folds `body` over the nonempty tiles."""
        state = jax.tree.map(functools.partial(mark_varying, get_varying_axes(self.q)), state)
        if self.indices is None:
            return body(self.get_tile(), state)
        indices, count = jnp.asarray(self.indices), np.int32(len(self.indices))
        if self.is_needed is not None:
            indices = indices[jnp.argsort(~self.is_needed)]
            count = self.is_needed.sum(dtype=np.int32)
        return lax.fori_loop(
            np.int32(0), count, lambda n, state: body(self.get_tile(*indices[n]), state), state
        )


@dataclasses.dataclass
class Tile:
    """A block of queries and keys, for all of a chunk's examples and heads."""

    chunk: Chunk
    rows: Span
    columns: Span

    @property
    def spans(self) -> Spans:
        """The tile's spans along the query, key and relative-distance axes."""
        rows, columns = self.rows, self.columns
        distances = _BiasSpan(None, rows.size + columns.size - 1, rows.length + columns.length - 1)
        distances = distances._replace(index=columns.start - rows.start + rows.length - rows.size)
        return {"t": rows, "s": columns, "r": distances}

    def slice_rows(self, x: Array) -> Array:
        return self.rows.slice_axis(x, 2)

    def slice_keys(self, x: Array) -> Array:
        return self.columns.slice_axis(x, 2)

    def compute_products(self) -> Array:
        """Returns the logits before any bias."""
        chunk = self.chunk
        products = self.dot_transposed(self.slice_rows(chunk.q), self.slice_keys(chunk.k))
        scale = chunk.logit_scale
        return self.apply_soft_cap(products if scale is None else products * scale)

    def apply_soft_cap(self, logits: Array) -> Array:
        cap = self.chunk.settings.logits_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits * (1 / cap))

    def compute_scores(self, products: Array) -> Array:
        """Returns the logits with the biases added, and -inf at masked elements."""
        operands, dtype = slice_tree(self.chunk.operands, self.spans), products.dtype
        biases = [] if operands.bias is None else [operands.bias.astype(dtype)]
        if operands.relative_bias is not None:
            biases.append(
                expand_relative_bias(operands.relative_bias.astype(dtype), self.rows.size)
            )
        mask = compute_tile_mask(self.chunk.settings, self.chunk.operands, self.rows, self.columns)
        if mask is not True and not biases and mask.shape[1:3] == (1, 1):
            # XLA fuses an addition into the matmul. Masked keys and queries are 0 here, not NaN.
            return products + jnp.where(mask, jnp.zeros((), dtype), -np.inf)
        products = products + functools.reduce(jnp.add, biases) if biases else products
        for bias in biases:  # A bias of -inf masks a logit even if its other terms are NaN.
            mask = (bias != -np.inf) & mask
        return products if mask is True else jnp.where(mask, products, -np.inf)

    def apply_dropout(self, x: Array) -> Array:
        """Returns `x` with 0 at the dropped weights."""
        dropout = slice_tree(self.chunk.operands.dropout, self.spans)
        return x if dropout is None else jnp.where(compute_dropout_mask(dropout), x, 0)

    def dot_transposed(self, x: Array, y: Array) -> Array:
        """Returns `x @ y.T`: (B, H, T, D) and (B, K, S, D) to (B, H, T, S)."""
        return self._ungroup_heads(self._contract(self._group_heads(x), 3, y, 3))

    def contract_keys(self, weights: Array, y: Array) -> Array:
        """Returns `weights @ y`: (B, H, T, S) and (B, K, S, D) to (B, H, T, D)."""
        return self._ungroup_heads(self._contract(self._group_heads(weights), 3, y, 2))

    def contract_queries(self, weights: Array, x: Array) -> Array:
        """Returns `weights.T @ x`: (B, H, T, S) and (B, H, T, D) to (B, K, S, D)."""
        # In this order XLA transposes the smaller arrays, instead of the weights.
        return self._contract(self._group_heads(x), 2, self._group_heads(weights), 2).swapaxes(2, 3)

    def _contract(self, x: Array, x_axis: int, y: Array, y_axis: int) -> Array:
        """Contracts `x_axis` with `y_axis`, batched over the examples and key heads."""
        chunk, axes = self.chunk, (((x_axis,), (y_axis,)), ((0, 1), (0, 1)))
        x, y = x.astype(chunk.k.dtype), y.astype(chunk.k.dtype)
        return lax.dot_general(x, y, axes, chunk.settings.precision, chunk.dtype)

    def _group_heads(self, x: Array) -> Array:
        """Stacks the rows of the query heads that share a key head."""
        key_heads = self.chunk.k.shape[1]
        return x.reshape(x.shape[0], key_heads, x.shape[1] // key_heads * x.shape[2], x.shape[3])

    def _ungroup_heads(self, x: Array) -> Array:
        return x.reshape(x.shape[0], self.chunk.q.shape[1], self.rows.size, x.shape[3])


class _BiasSpan(Span):
    """A span of a relative bias, whose `index` is its start."""

    @property
    def start(self) -> Any:
        return self.index
