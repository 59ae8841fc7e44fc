"""The named tuples that public functions return."""

from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax import Array
from jax.core import Tracer

Data = TypeVar("Data")  # An array, or a tree of them.


def format_result(result: Any) -> str:
    """Formats `result` on one line: each field's dtype and shape, and a mask's kept fraction."""
    fields = (f"{f}=<{_format_field(x)}>" for f, x in zip(result._fields, result, strict=True))
    return f"{type(result).__name__}({', '.join(fields)})"


def _format_field(x: Any) -> str:
    if not hasattr(x, "dtype"):
        return f"tree of {len(jax.tree.leaves(x))} leaves"
    is_mask = isinstance(x, Array) and not isinstance(x, Tracer) and x.dtype == bool and x.size
    return f"{x.dtype}{list(x.shape)}" + (f", {float(x.mean()):.1%} kept" if is_mask else "")


class Masked(NamedTuple, Generic[Data]):
    """An output and its mask, which is True where kept and has size 1 on shared axes."""

    output: Data
    mask: Data

    def __repr__(self) -> str:
        return format_result(self)


class Noisy(NamedTuple, Generic[Data]):
    """An output, and the noise that was multiplied or added in, with size 1 on shared axes."""

    output: Data
    noise: Data

    def __repr__(self) -> str:
        return format_result(self)


class Selected(NamedTuple):
    """The tokens that were kept, and their indices in the input."""

    output: Array
    indices: Array

    def __repr__(self) -> str:
        return format_result(self)
