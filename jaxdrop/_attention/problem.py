"""The description of an attention problem that every back end takes.

Every array has four axes, after any that `jax.vmap` has added. A layout string names them, so that
slicing, sharding and batching need no code for a new operand.
"""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import AbstractMesh

from jaxdrop._core.noise import get_working_dtype

Tree = TypeVar("Tree")
# Forward takes (settings, operands). Backward also takes (residuals, cotangents).
Pass = Callable[..., Any]
Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset

# Examples, query heads, key heads, queries, keys, features, and distances from query to key.
# An array that is not listed broadcasts against the weights, whose layout is "bhts".
_LAYOUTS = {"q": "bthd", "output": "bthd", "k": "bskd", "v": "bskd", "relative_bias": "bh.r"}


@dataclasses.dataclass(frozen=True)
class Target:
    """The platform and device count of a pass, which are known only at lowering."""

    platform: str
    device_count: int = 1  # If above 1, XLA may shard any array across the devices.
    differentiable: bool = False  # Whether JAX will differentiate the pass itself.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static part of a problem."""

    precision: Precision
    scale: float = 1.0  # Positive. It is 1 where the scale is an operand.
    # A query at position `i` attends to the keys from `i - left` to `i + right`.
    left: int | None = None
    right: int | None = None
    logits_soft_cap: float | None = None
    return_residual: bool = False
    shared_segments: bool = False  # Whether queries and keys have the same segment ids.
    implementation: str | None = None
    save_stats: bool = False  # Whether the forward pass returns the softmax statistics.
    gradients: tuple[str, ...] = ()  # The operands besides q, k and v that need a gradient.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """The rate, and the random vectors from which `compute_dropout_mask` builds the mask."""

    rate: Array
    row_factor: Array
    row_offset: Array
    column: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    queries: Array  # (B, 1, T, 1)
    keys: Array  # (B, 1, 1, S)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """The arrays of a problem, or their gradients."""

    q: Array  # (B, T, H, D)
    k: Array  # (B, S, K, D), where K divides H
    v: Array
    scale: Array | None = None  # Positive, (B, 1, 1, 1).
    bias: Array | None = None
    relative_bias: Array | None = None  # (B, H, 1, T + S - 1)
    mask: Array | None = None
    segment_ids: Segments | None = None
    query_seq_lengths: Array | None = None  # These four are int32, (B, 1, 1, 1).
    key_value_seq_lengths: Array | None = None
    prefix_lengths: Array | None = None
    query_offset: Array | None = None
    dropout: Dropout | None = None

    @property
    def weights_shape(self) -> tuple[int, int, int, int]:
        """(B, H, T, S), where B is 1 if the arrays have no batch axis yet."""
        *batch, q_len, heads, _ = self.q.shape
        return batch[-1] if batch else 1, heads, q_len, self.k.shape[-3]

    @property
    def total_batch_size(self) -> int:
        """The number of examples, times the size of each axis that `jax.vmap` has added."""
        return math.prod(self.q.shape[:-3])

    @property
    def has_bias(self) -> bool:
        return self.bias is not None or self.relative_bias is not None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    """The result of a forward pass, in a form that any back end's backward pass can use.

    A weight is `exp(logit - row_max) / 2^log2_row_sum`. A back end may fold any part of one
    statistic into the other. A fully masked row has `log2_row_sum = inf`.
    """

    output: Array  # (B, T, H, D)
    log2_row_sum: Array | None = None  # (B, H, T, 1)
    row_max: Array | None = None

    @property
    def log_sum_exp(self) -> Array:
        assert self.log2_row_sum is not None and self.row_max is not None
        return self.row_max + self.log2_row_sum * math.log(2)

    @property
    def is_empty(self) -> Array:
        """Which query rows are fully masked, as (B, H, T, 1)."""
        assert self.log2_row_sum is not None
        return self.log2_row_sum == np.inf


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Results:
    """The results that the caller receives, or their cotangents."""

    output: Array
    residual: Array | None = None  # (B, H, T, 1)


@dataclasses.dataclass(frozen=True)
class Backend:
    """One implementation. It is never selected for an option that is not in `supports`."""

    name: str
    platform: str | None  # None for all platforms.
    supports: frozenset[str]
    get_unsupported_reason: Callable[[Settings, Operands], str | None]  # Besides `supports`.
    is_default: Callable[[], bool]  # Whether `implementation=None` may select it.
    forward: Callable[[Target, Settings, Operands], Residuals]
    backward: Callable[[Target, Settings, Operands, Residuals, Results], Operands]
    lowering_context: Callable[[], AbstractContextManager[Any]] = nullcontext


# The operands and settings that are disabled by default, except those that control dispatch.
OPTIONS = frozenset(
    field.name
    for field in (*dataclasses.fields(Operands), *dataclasses.fields(Settings))
    if isinstance(field.default, bool | None) and field.name not in ("implementation", "save_stats")
)


def get_used_options(settings: Settings, operands: Operands) -> set[str]:
    """Returns the names in `OPTIONS` that the problem enables."""
    values = vars(settings) | vars(operands)
    return {name for name in OPTIONS if values[name] is not None and values[name] is not False}


def select_differentiated(settings: Settings, operands: Operands) -> Operands:
    """Returns the operands for which the backward pass computes gradients."""
    others = {name: getattr(operands, name) for name in settings.gradients}
    return Operands(operands.q, operands.k, operands.v, **others)


def is_symbolic(*sizes: int) -> bool:
    """Returns whether any of `sizes` is a symbolic dimension of `jax.export`."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def get_result_types(settings: Settings, operands: Operands, *rest: Residuals | Results) -> Any:
    """Returns the shapes and dtypes of a pass's results. `rest` is empty for a forward pass."""
    if rest:
        gradients = select_differentiated(settings, operands)
        return jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), gradients)
    *batch, q_len, heads, _ = operands.q.shape
    output: Any = ShapeDtypeStruct((*batch, q_len, heads, operands.v.shape[-1]), operands.q.dtype)
    row_stats: Any = ShapeDtypeStruct(
        (*batch, heads, q_len, 1), get_working_dtype(operands.q.dtype)
    )
    if not settings.save_stats:
        return Residuals(output)
    return Residuals(output, row_stats, row_stats)


def map_with_layout(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Maps `function(layout, *leaves)` over trees of this module's classes.

    A layout has a letter for each axis, or a digit for a mapped one, or "." where the size is 1.
    """

    def apply_to_leaf(path: Any, x: Any, *rest: Any) -> Any:
        layout = "0123456789"[: len(x.shape) - 4] + _LAYOUTS.get(path[-1].name, "bhts")
        return function(mark_broadcast_axes(layout, x.shape), x, *rest)

    return jax.tree.map_with_path(apply_to_leaf, tree, *others)


def mark_broadcast_axes(layout: str, shape: tuple[int, ...]) -> str:
    """Returns the layout with "." on the axes of size 1."""
    return "".join(name if size != 1 else "." for name, size in zip(layout, shape, strict=True))


def get_mesh(operands: Operands) -> AbstractMesh:
    """Returns the context's mesh, or else that of the operands. It may be empty."""
    meshes = [get_sharding(x).mesh for x in jax.tree.leaves(operands)]
    mesh = jax.sharding.get_abstract_mesh()
    return next((x for x in (mesh, *meshes) if not x.empty), mesh)


def get_sharding(x: Any) -> Any:
    """Returns the sharding of an abstract value, or of an array's abstract value."""
    return (jax.typeof(x) if isinstance(x, Array | np.ndarray) else x).sharding
