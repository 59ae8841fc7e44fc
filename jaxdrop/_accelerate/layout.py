"""Follows axes through transposes, reshapes and broadcasts, whatever their positions."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdrop._accelerate.graph import MARKS, MOVES, Node, Unproven, Value


@dataclasses.dataclass(eq=False)
class Axis:
    """An axis of two or more elements. A reshape may later show that it has parts."""

    size: int
    parts: "tuple[Axis, ...]" = ()


Group = tuple[Axis, ...]  # The axes that one dimension of an array holds, major first.
Layout = tuple[Group, ...]


def flat(*groups: Iterable[Axis]) -> Group:
    """Returns the axes of these groups, each replaced by its finest known parts."""
    return tuple(
        part
        for group in groups
        for axis in group
        for part in (flat(axis.parts) if axis.parts else (axis,))
    )


def size_of(group: Iterable[Axis]) -> int:
    """Returns how many elements these axes span."""
    return math.prod(axis.size for axis in group)


def fresh(shape: Iterable[int]) -> Layout:
    """Returns a layout of new axes."""
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


class Placed(NamedTuple):
    """A value, and the axes that its dimensions hold."""

    value: Value
    layout: Layout

    @property
    def axes(self) -> Group:
        """Those along which it may vary."""
        pairs = zip(self.layout, self.value.varies, strict=True)
        return flat(*(group for group, varies in pairs if varies))

    def varies_along(self, axes: Iterable[Axis]) -> bool:
        return not set(self.axes).isdisjoint(flat(axes))

    def operands(self) -> "list[Placed]":
        """Returns the operands of the elementwise equation that made it."""
        return [self.beside(value) for value in self.value.operands]

    def beside(self, value: Value) -> "Placed":
        """Places a value that meets this one elementwise: a scalar, or one of the same rank."""
        pairs = zip(self.layout, value.shape, strict=False)
        return Placed(value, tuple(() if size == 1 else group for group, size in pairs))

    def earlier(self, *also: str) -> "Iterator[Placed]":
        """Yields this value and each that it is a rearrangement of, looking through `also` too."""
        yield (placed := self)
        while (node := placed.value.node) and (node.name in MOVES or node.name in also):
            try:
                placed = Placed(node.inputs[0], _before(node, placed.layout))
            except Unproven:
                return
            yield placed

    def source(self, *also: str) -> "Placed":
        """Returns the last of `earlier`."""
        *_, first = self.earlier(*also)
        return first

    def bare(self) -> "Placed":
        """As `source`, looking through everything that leaves the numbers as they are."""
        placed = self.source(*MARKS)
        is_cast = placed.value.made_by == "convert_element_type"
        if is_cast and placed.value.operands[0].dtype == placed.value.dtype:
            return placed.operands()[0].bare()
        return placed

    def is_at(self, other: "Placed") -> bool:
        """Returns whether both are one value with its elements in the same places."""
        own, others = ([flat(group) for group in each.layout] for each in (self, other))
        return self.value is other.value and own == others

    def moved(self, node: Node) -> "Placed":
        """Returns the result of a node that rearranges this value."""
        (result,) = node.outputs
        if node.name == "transpose":
            return Placed(result, tuple(self.layout[i] for i in node.params["permutation"]))
        if math.prod(result.shape) != math.prod(self.value.shape):
            raise Unproven("its weights are repeated along a new axis")
        order = node.params.get("dimensions") if node.name == "reshape" else None
        groups = self.layout if order is None else [self.layout[i] for i in order]
        if node.name == "broadcast_in_dim":
            places = node.params["broadcast_dimensions"]
            groups = [self.layout[i] for i in sorted(range(len(places)), key=places.__getitem__)]
        return Placed(result, _regrouped(flat(*groups), result.shape))


def _before(node: Node, layout: Layout) -> Layout:
    """Returns the layout of a node's operand, given that of its result."""
    shape = node.inputs[0].shape
    if node.name == "transpose":
        return tuple(layout[node.params["permutation"].index(i)] for i in range(len(shape)))
    if node.name == "broadcast_in_dim":
        pairs = zip(node.params["broadcast_dimensions"], shape, strict=True)
        return tuple(() if size == 1 else layout[i] for i, size in pairs)
    if node.name == "reshape" and node.params["dimensions"] is not None:
        order = tuple(node.params["dimensions"])
        groups = _regrouped(flat(*layout), [shape[i] for i in order])
        return tuple(groups[order.index(i)] for i in range(len(shape)))
    return _regrouped(flat(*layout), shape) if node.name in MOVES else layout


def _regrouped(axes: Group, shape: Sequence[int]) -> Layout:
    """Deals axes out to the dimensions of a reshape, splitting any that straddles two."""
    rest, groups = list(axes), []
    for size in shape:
        group = []
        while size > 1:
            axis = rest.pop(0)
            if axis.size > size and axis.size % size == 0:
                axis.parts = Axis(size), Axis(axis.size // size)
                axis, minor = axis.parts
                rest.insert(0, minor)
            if size % axis.size:
                raise Unproven("a reshape mixes its axes")
            group.append(axis)
            size //= axis.size
        groups.append(tuple(group))
    return tuple(groups)


def arranged(xp: Any, x: Any, placed: Placed, groups: Sequence[Group], full: bool = False) -> Any:
    """Returns the array of a value with one dimension for each group.

    A group along which the value does not vary gets size 1, unless `full`. `xp` is NumPy or JAX's.
    """
    x = xp.asarray(x)
    if any(size > 1 and not v for size, v in zip(x.shape, placed.value.varies, strict=True)):
        x = x[tuple(slice(None) if varies else slice(1) for varies in placed.value.varies)]
    own = flat(*(group for group, size in zip(placed.layout, x.shape, strict=True) if size > 1))
    groups = [flat(group) if full or set(own) & set(flat(group)) else () for group in groups]
    order = flat(*groups)
    x = x.reshape([axis.size for axis in own])
    x = x.transpose([own.index(axis) for axis in order if axis in own])
    if len(own) < len(order):
        x = x.reshape([axis.size if axis in own else 1 for axis in order])
        x = xp.broadcast_to(x, [axis.size for axis in order])
    return x.reshape([size_of(group) for group in groups])
