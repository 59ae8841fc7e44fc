"""Reads the steps from a product of queries and keys to the input of a softmax."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxdrop._accelerate.constants import number
from jaxdrop._accelerate.graph import PRODUCT, Node, Unproven
from jaxdrop._accelerate.layout import Group, Placed, flat, fresh

_MOST_VISITS = 200


class NoProduct(Unproven):
    """The input of a softmax does not come from a product."""


class Step(NamedTuple):
    """One elementwise change. `hide` puts `operand` wherever `condition` is not `shows`."""

    kind: Literal["mul", "div", "add", "sub", "neg", "tanh", "cast", "hide"]
    dtype: Any  # Of its result.
    operand: Placed | None = None
    condition: Placed | None = None
    shows: bool = True


class Logits(NamedTuple):
    """`steps` applied to the product of `q` and `k`."""

    product: Node
    q: Placed
    k: Placed
    features: Group
    steps: tuple[Step, ...]


class Scaling(NamedTuple):
    """What the steps do to the product itself, in the terms of `attention`."""

    scale: float
    cap: float | None
    by_query: tuple[Step, ...]  # Factors that are traced, or that differ between heads or queries.


def read_logits(x: Placed, keys: Group) -> Logits:
    """Searches back from a softmax. Of two products that are added, the first is taken."""
    pending: list[tuple[Placed, tuple[Step, ...]]] = [(x, ())]
    reasons: list[Unproven] = []
    for _ in range(_MOST_VISITS):
        if not pending:
            break
        x, later = pending.pop()
        x = x.bare()
        try:
            if x.value.node and x.value.node.name == PRODUCT:
                return _from_product(x.value.node, x, keys, later)
            ways = [way for way in _ways_back(x) if way[0].varies_along(keys)]
            pending += [(before, steps + later) for before, steps in reversed(ways)]
        except Unproven as reason:
            reasons.append(reason)
    raise reasons[0] if reasons else NoProduct("its logits are not a product of queries and keys")


def _ways_back(x: Placed) -> Iterator[tuple[Placed, tuple[Step, ...]]]:
    """Yields each operand that may lead to the product, and the steps from it to `x`."""
    name, dtype = x.value.made_by, x.value.dtype
    if not x.value.is_wide_float:
        raise Unproven(f"its logits pass through {dtype}")
    if name in ("add", "mul", "sub", "div"):
        first, second = x.operands()
        yield first, (Step(name, dtype, second.source()),)
        if name == "sub":
            yield second, (Step("neg", dtype), Step("add", dtype, first.source()))
        elif name != "div":
            yield second, (Step(name, dtype, first.source()),)
    elif name in ("neg", "tanh", "convert_element_type"):
        yield x.operands()[0], (Step(name if name in ("neg", "tanh") else "cast", dtype),)
    elif name == "select_n" and x.value.operands[0].is_of(np.bool_):
        condition, if_false, if_true = x.operands()
        yield if_true, (Step("hide", dtype, if_false.source(), condition.source(), True),)
        yield if_false, (Step("hide", dtype, if_true.source(), condition.source(), False),)
    elif name:
        raise NoProduct(f"its logits come from {name}, which attention cannot do")


def _from_product(node: Node, x: Placed, keys: Group, steps: tuple[Step, ...]) -> Logits:
    summed, batched = node.params["dimension_numbers"]
    if not all(value.is_wide_float for value in (*node.inputs, x.value)):
        raise Unproven("its queries or keys are quantised or complex")
    features = fresh(node.inputs[0].shape[axis] for axis in summed[0])
    shared, free = x.layout[: len(batched[0])], iter(x.layout[len(batched[0]) :])
    sides = []
    for value, own_summed, own_batched in zip(node.inputs, summed, batched, strict=True):
        groups = dict(zip((*own_summed, *own_batched), (*features, *shared), strict=True))
        layout = [groups[i] if i in groups else next(free) for i in range(len(value.shape))]
        sides.append(Placed(value, tuple(layout)))
    for q, k in (sides, sides[::-1]):
        if set(flat(keys)) <= set(flat(*k.layout)) - set(flat(*q.layout)) and summed[0]:
            return Logits(node, q, k, flat(*features), (Step("cast", x.value.dtype), *steps))
    raise Unproven("its softmax is not over the keys alone")


def read_scaling(steps: tuple[Step, ...], keys: Group) -> Scaling:
    """Gathers the factors before and after any `tanh` into a scale and a soft cap."""
    scale, cap, by_query, kinds = 1.0, None, [], set()
    for step in steps:
        if step.kind == "tanh":
            if kinds & {"tanh", "add", "sub", "hide"}:
                raise Unproven("its tanh comes after a bias, a mask or another tanh")
            cap = 1.0
        elif step.kind in ("mul", "div", "neg"):
            factor = -1.0 if step.operand is None else number(step.operand.value)
            if factor and math.isfinite(factor):
                factor = 1 / factor if step.kind == "div" else factor
                scale, cap = scale * factor, cap and cap * abs(factor)
            elif step.operand and step.operand.varies_along(keys):
                raise Unproven("its logits are multiplied by an array that differs between keys")
            elif kinds & {"tanh", "hide"}:
                raise Unproven("a factor that is not constant follows its tanh or its mask")
            else:
                by_query.append(step)
        kinds.add(step.kind)
    return Scaling(scale, cap, tuple(by_query))
