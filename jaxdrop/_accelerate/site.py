"""Proves that the equations around a softmax are attention."""

from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxdrop._accelerate.graph import Node, Unproven, Value
from jaxdrop._accelerate.hiding import Hiding, prove_hiding
from jaxdrop._accelerate.layout import Group, Placed, flat, size_of
from jaxdrop._accelerate.logits import Logits, Scaling, Step, read_logits, read_scaling
from jaxdrop._accelerate.masks import Bernoulli
from jaxdrop._accelerate.roles import Roles, deal
from jaxdrop._accelerate.softmax import Softmax
from jaxdrop._accelerate.weights import Gate, Mixing, read_weights

# Beyond these sizes, building the weights once costs no more than computing them in both passes.
SHORTEST = 32  # Queries, and keys.
FEWEST_WEIGHTS = 256 * 256  # In one head, unless each weight has a draw of its own.
WIDEST = 256  # Features of one head.


class Site(NamedTuple):
    """One attention, from the first product to the second."""

    logits: Logits
    scaling: Scaling
    hiding: Hiding
    dropout: Gate | None
    factors: tuple[Step, ...]  # Of the output.
    mixing: Mixing
    roles: Roles
    precision: lax.Precision

    @property
    def draw(self) -> Node | None:
        return self.dropout.condition.value.node if self.dropout else None

    @property
    def mask_form(self) -> Hashable:
        """Two sites with equal keys drop the same weights if this is equal too."""
        assert self.dropout
        drawn = self.dropout.condition.axes
        strides = {axis: size_of(drawn[i + 1 :]) for i, axis in enumerate(drawn)}

        def runs(group: Group) -> tuple[tuple[int, int], ...]:
            """Returns the strides between which the group's elements lie in the mask."""
            found: list[tuple[int, int]] = []
            for axis in (axis for axis in flat(group) if axis in strides):
                end = strides[axis] * axis.size
                is_joined = found and found[-1][1] == end
                found.append((found.pop()[0] if is_joined else end, strides[axis]))
            return tuple(found)

        return self.dropout.keeps, *map(runs, self.roles.of_weights[-4:])

    @property
    def inputs(self) -> list[Value]:
        """All that `attention` is computed from."""
        steps = self.scaling.by_query if self.hiding.kind == "band" else self.logits.steps
        placed = self.logits.q, self.logits.k, self.mixing.v, *_operands(*steps, *self.factors)
        return [x.value for x in placed] + (self.draw.inputs if self.draw else [])


def read_site(softmax: Softmax, masks: Mapping[Node, Bernoulli], live: Container[Node]) -> Site:
    """Returns the attention that a softmax is the middle of, or raises `Unproven`."""
    keys = softmax.keys
    logits = read_logits(softmax.logits, keys)
    weights, mixing = read_weights(softmax.weights, keys, live)
    scaling, dropout = read_scaling(logits.steps, keys), weights.dropout(masks)
    axes = flat(*softmax.weights.layout)
    if set(axes) - set(flat(*logits.q.layout, *logits.k.layout)):
        raise Unproven("its logits are repeated along a new axis")
    q, k, v = _narrowest(logits.q, logits.k, mixing.v)
    mask, mapped = None, ()
    if dropout and (node := dropout.condition.value.node):
        if not masks[node].is_plain:
            raise Unproven("its dropout has an array of rates")
        mask, order = dropout.condition, masks[node].order
        mapped = tuple(mask.layout[order.index(i)] for i in range(len(node.inputs[0].shape)))
    roles = deal(axes, keys, (k, v), _operands(*logits.steps), mask, mapped)
    hiding = prove_hiding(logits.steps, weights.gates, roles, softmax.is_stable)
    precision = _precision(logits.product, mixing.product)
    is_drawn_in_full = mask is not None and set(mask.axes) == set(flat(axes))
    _check_gain(roles, max(map(size_of, (logits.features, mixing.features))), is_drawn_in_full)
    logits, mixing = logits._replace(q=q, k=k), mixing._replace(v=v)
    return Site(logits, scaling, hiding, dropout, tuple(weights.factors), mixing, roles, precision)


def has_fixed_size(value: Value) -> bool:
    """Returns whether a value has elements, and their number is known."""
    return not any(map(jax.export.is_symbolic_dim, value.shape)) and 0 not in value.shape


def _check_gain(roles: Roles, width: int, is_drawn_in_full: bool) -> None:
    queries, keys = size_of(roles.queries), size_of(roles.keys)
    if min(queries, keys) < SHORTEST or (queries * keys < FEWEST_WEIGHTS and not is_drawn_in_full):
        raise Unproven(f"{queries} queries and {keys} keys are too few to gain from fusing")
    if width > WIDEST:
        raise Unproven(f"heads of size {width} are too wide to gain from fusing")


def _operands(*steps: Step) -> list[Placed]:
    return [x for step in steps for x in (step.operand, step.condition) if x]


def _narrowest(q: Placed, k: Placed, v: Placed) -> tuple[Placed, ...]:
    """Looks behind repeated heads, and behind casts that widen queries and keys beyond `v`."""
    if not all(has_fixed_size(x.value) for x in (q, k, v)):
        raise Unproven("its sizes are symbolic or 0")

    def narrow(x: Placed) -> Placed:
        x = x.source()
        is_cast = x.value.made_by == "convert_element_type"
        if is_cast and x.value.operands[0].dtype == v.value.dtype and _is_wider(x, v):
            return x.operands()[0].source()
        return x

    return narrow(q), narrow(k), v.source()


def _is_wider(a: Placed, b: Placed) -> bool:
    return a.value.dtype.itemsize > b.value.dtype.itemsize


def _precision(*products: Node) -> lax.Precision:
    """Returns the highest precision that either product asks for."""
    asked: list[Any] = [node.params["precision"] or (lax.Precision.DEFAULT,) for node in products]
    if not all(isinstance(each, tuple) for each in asked):
        raise Unproven("one of its products names an algorithm")
    return max((each for pair in asked for each in pair), key=lambda each: each.value)
