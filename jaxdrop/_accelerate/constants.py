"""What is known of a value before the program runs: all of it, or the few numbers it may hold."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer

from jaxdrop._accelerate.graph import ELEMENTWISE, MARKS, MOVES, Node, Value
from jaxdrop._accelerate.layout import Placed

_MOST_ELEMENTS = 2**26
_MOST_LEVELS = 4
_DEPTH = 32

_FUNCTIONS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "abs": np.abs, "sqrt": np.sqrt, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "rsqrt": lambda x: 1 / np.sqrt(x)},
    **dict.fromkeys((*MARKS, "stop_gradient", "convert_element_type"), lambda x: x),
    "div": np.divide,
    "select_n": lambda which, if_false, if_true: np.where(which, if_true, if_false),
}
_SELECTIONS = MOVES | {"slice", "dynamic_slice"}


def known(value: Value) -> np.ndarray | None:
    """Returns a constant's array, in which a repeated axis may have size 1; or else None."""
    return _known(value, {}, _DEPTH)


def number(value: Value) -> float | None:
    """Returns the one number that a constant repeats, or else None."""
    array = None if any(value.varies) else known(value)
    return None if array is None else float(array.flat[0])


def levels(value: Value, depth: int = _DEPTH // 3) -> np.ndarray | None:
    """Returns a few numbers among which every element must be, or else None."""
    node = value.node
    if value.is_of(np.bool_) and any(value.varies):
        return np.array([False, True])
    if node and depth and node.name in _SELECTIONS:
        return levels(node.inputs[0], depth)
    if node and depth and _is_arithmetic(node):
        each = [levels(x, depth - 1) for x in node.inputs]
        if all(x is not None for x in each):
            found = np.unique(_applied(node, np.meshgrid(*each)))  # pyright: ignore[reportArgumentType]
            return found if found.size <= _MOST_LEVELS else None
    if (array := known(value)) is None:
        return np.array([False, True]) if value.is_of(np.bool_) else None
    low, high = array.min(), array.max()
    return np.unique([low, high]) if ((array == low) | (array == high)).all() else None


def are_equal(a: Placed, b: Placed, depth: int = 6) -> bool:
    """Returns whether two values are sure to hold the same numbers in the same places."""
    a, b = a.bare(), b.bare()
    if a.is_at(b):
        return True
    if (constant := number(a.value)) is not None:
        return constant == number(b.value)
    name = a.value.made_by
    is_alike = name == b.value.made_by and a.value.dtype == b.value.dtype
    if not (depth and is_alike and name in ELEMENTWISE):
        return False
    pairs = list(zip(a.operands(), b.operands(), strict=False))
    is_whole = len(a.value.operands) == len(b.value.operands)
    return is_whole and all(are_equal(x, y, depth - 1) for x, y in pairs)


def _known(value: Value, memo: dict[Value, Any], depth: int) -> np.ndarray | None:
    if value in memo:
        return memo[value]
    node = value.node
    is_real = any(map(value.is_of, (np.bool_, np.integer, jnp.floating)))
    if not (is_real and isinstance(value.aval, ShapedArray) and depth) or value.is_argument:
        return None
    sizes = [size for size, varies in zip(value.shape, value.varies, strict=True) if varies]
    if any(map(jax.export.is_symbolic_dim, sizes)) or not 0 < math.prod(sizes) <= _MOST_ELEMENTS:
        return None
    if node is None:
        given = value.given
        is_local = not isinstance(given, Tracer) and getattr(given, "is_fully_addressable", True)
        return np.asarray(given, value.dtype) if given is not None and is_local else None
    if not (_is_arithmetic(node) or node.name in MOVES or node.name in ("slice", "iota")):
        return None
    memo[value], operands = None, []
    for x in node.inputs:
        operands.append(_known(x, memo, depth - 1))
        if operands[-1] is None:
            return None
    memo[value] = _applied(node, operands) if _is_arithmetic(node) else _moved(node, operands)
    return memo[value]


def _is_arithmetic(node: Node) -> bool:
    """Returns whether NumPy computes what XLA does. They differ in making integers of floats."""
    result = node.outputs[0]
    if node.name == "select_n":
        return node.inputs[0].is_of(np.bool_) and len(node.inputs) == 3
    if node.name == "div" or (node.name in _FUNCTIONS and node.inputs[0].is_of(jnp.floating)):
        return not result.is_of(np.integer)
    return node.name in _FUNCTIONS


def _applied(node: Node, operands: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[node.name](*operands)).astype(node.outputs[0].dtype)


def _moved(node: Node, operands: list[Any]) -> np.ndarray | None:
    params, result = node.params, node.outputs[0]
    if node.name == "iota":
        shape = [size if i == params["dimension"] else 1 for i, size in enumerate(result.shape)]
        return np.arange(math.prod(shape)).astype(result.dtype).reshape(shape)
    x = operands[0]
    if node.name == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
        x = x.transpose(np.argsort(params["broadcast_dimensions"]).astype(int))
        return x.reshape([sizes.get(axis, 1) for axis in range(len(result.shape))])
    if node.name == "transpose":
        return x.transpose(params["permutation"])
    x = np.broadcast_to(x, node.inputs[0].shape)
    if node.name == "slice":
        strides = params["strides"] or (1,) * x.ndim
        return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    order = params["dimensions"] if node.name == "reshape" else None
    return (x if order is None else x.transpose(order)).reshape(result.shape)
