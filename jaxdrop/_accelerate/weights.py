"""Reads the steps from a softmax to the product with the values."""

import dataclasses
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from jaxdrop._accelerate.constants import number
from jaxdrop._accelerate.graph import MARKS, MOVES, PRODUCT, Node, Unproven
from jaxdrop._accelerate.layout import Group, Layout, Placed, flat, fresh
from jaxdrop._accelerate.logits import Step
from jaxdrop._accelerate.masks import Bernoulli

SECOND_USE = "its logits or weights are also returned or used elsewhere, so they must be built"


class Gate(NamedTuple):
    """Sets weights to 0 wherever `condition` is not `keeps`."""

    condition: Placed
    keeps: bool
    clears_nan: bool  # A selection does, and a product does not.


@dataclasses.dataclass
class Weights:
    """What is done to a softmax's result, in any order, since all of it commutes."""

    keys: Group
    factors: list[Step] = dataclasses.field(default_factory=list)  # Each is one for all keys.
    gates: list[Gate] = dataclasses.field(default_factory=list)

    def dropout(self, masks: Mapping[Node, Bernoulli]) -> Gate | None:
        """Takes the gate that is a random mask out of `gates`."""
        drawn = [gate for gate in self.gates if gate.condition.value.node in masks]
        if len(drawn) > 1:
            raise Unproven("its weights are dropped twice")
        self.gates = [gate for gate in self.gates if gate not in drawn]
        return drawn[0] if drawn else None


class Mixing(NamedTuple):
    """The product of the weights and the values."""

    product: Node
    v: Placed
    features: Group
    output: Placed


def read_weights(x: Placed, keys: Group, live: Container[Node]) -> tuple[Weights, Mixing]:
    """Follows a softmax's result through its only use at each step."""
    weights = Weights(keys)
    while True:
        users = [node for node in x.value.users if node in live]
        if len(users) != 1:
            raise Unproven(SECOND_USE if users else "its weights meet no values in this function")
        (node,) = users
        if not all(value.is_wide_float for value in node.outputs):
            raise Unproven(f"its weights go through {node.name}, to another type")
        if node.name == PRODUCT:
            other, result, summed, features = _sides(node, x)
            if summed or features:
                if set(summed) != set(flat(keys)) or not other.value.is_wide_float:
                    raise Unproven("its second product is not a sum of real values over the keys")
                return weights, Mixing(node, other, features, result)
            _add_factor(weights, other)
            x = result
        else:
            x = x.moved(node) if node.name in MOVES else _after(weights, node, x)


def _after(weights: Weights, node: Node, x: Placed) -> Placed:
    """Notes what an elementwise node does to `x`, and returns its result."""
    if node.name not in (*MARKS, "convert_element_type", "mul", "div", "select_n"):
        raise Unproven(f"its weights go through {node.name}, which attention cannot do")
    if node.outputs[0].shape != x.value.shape:
        raise Unproven("its weights are repeated along a new axis")
    others = [x.beside(value) for value in node.inputs if value is not x.value]
    if node.name == "mul":
        _add_factor(weights, others[0])
    elif node.name == "div":
        if node.inputs[0] is not x.value:
            raise Unproven("something is divided by its weights")
        _add_divisor(weights, others[0])
    elif node.name == "select_n":
        if not node.inputs[0].is_of(np.bool_) or number(others[1].value) != 0:
            raise Unproven("some of its weights are replaced by something other than 0")
        _add_gate(weights, Gate(others[0], node.inputs[2] is x.value, True))
    return x.beside(node.outputs[0])


def _add_factor(weights: Weights, factor: Placed) -> None:
    if not factor.source().varies_along(weights.keys):
        weights.factors.append(Step("mul", None, factor.source()))
        return
    factor = factor.bare()
    name = factor.value.made_by
    if factor.value.is_of(np.bool_):
        return _add_gate(weights, Gate(factor, True, False))
    if name == "convert_element_type" and _keeps_its_numbers(factor):
        return _add_factor(weights, factor.operands()[0])
    if factor.value.is_wide_float and name in ("mul", "div"):
        first, second = factor.operands()
        _add_factor(weights, first)
        return (_add_factor if name == "mul" else _add_divisor)(weights, second)
    if name == "sub" and number(factor.value.operands[0]) == 1:
        cast = factor.operands()[1].bare()
        if cast.value.made_by == "convert_element_type" and cast.value.operands[0].is_of(np.bool_):
            return _add_gate(weights, Gate(cast.operands()[0], False, False))
    if name == "select_n" and factor.value.operands[0].is_of(np.bool_):
        condition, if_false, if_true = factor.operands()
        for keeps, kept, dropped in ((True, if_true, if_false), (False, if_false, if_true)):
            if number(dropped.value) == 0:
                _add_gate(weights, Gate(condition, keeps, False))
                return _add_factor(weights, kept)
    raise Unproven("its weights are multiplied by an array that differs between keys")


def _keeps_its_numbers(cast: Placed) -> bool:
    return cast.value.is_wide_float or cast.value.operands[0].is_of(np.bool_)


def _add_divisor(weights: Weights, divisor: Placed) -> None:
    if divisor.source().varies_along(weights.keys):
        raise Unproven("its weights are divided by an array that differs between keys")
    weights.factors.append(Step("div", None, divisor.source()))


def _add_gate(weights: Weights, gate: Gate) -> None:
    condition = gate.condition.bare()
    if condition.value.made_by == "not":
        _add_gate(weights, Gate(condition.operands()[0], not gate.keeps, gate.clears_nan))
    elif condition.varies_along(weights.keys):
        weights.gates.append(gate._replace(condition=condition))
    elif gate.clears_nan:
        weights.factors.append(Step("hide", None, None, condition, gate.keeps))
    elif gate.keeps:
        weights.factors.append(Step("mul", None, condition))
    else:
        raise Unproven("its weights are multiplied by a negated mask of whole rows")


def _sides(node: Node, x: Placed) -> tuple[Placed, Placed, Group, Group]:
    """Returns a product's other operand and result, the axes summed, and the other's own axes."""
    summed, batched = node.params["dimension_numbers"]
    own = node.inputs.index(x.value)
    other = node.inputs[1 - own]
    pairs = zip((*summed[1 - own], *batched[1 - own]), (*summed[own], *batched[own]), strict=True)
    met = {theirs: x.layout[ours] for theirs, ours in pairs}
    layout = tuple(met.get(i, new) for i, new in enumerate(fresh(other.shape)))

    def free(side: int, groups: Layout) -> Layout:
        return tuple(g for i, g in enumerate(groups) if i not in (*summed[side], *batched[side]))

    ours, theirs = free(own, x.layout), free(1 - own, layout)
    result = (*(x.layout[i] for i in batched[own]), *(theirs + ours if own else ours + theirs))
    over = flat(*(x.layout[i] for i in summed[own]))
    return Placed(other, layout), Placed(node.outputs[0], result), over, flat(*theirs)
