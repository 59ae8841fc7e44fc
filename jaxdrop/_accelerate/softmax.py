"""Recognises a softmax from its equations, starting at the exponential."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxdrop._accelerate.constants import are_equal, number
from jaxdrop._accelerate.graph import MARKS, Node
from jaxdrop._accelerate.layout import Group, Placed, flat, fresh

_CAST = "convert_element_type"


class Softmax(NamedTuple):
    logits: Placed
    weights: Placed
    keys: Group  # The axes that it normalises over.
    # Without its peak taken off first, a row of huge negative logits is not averaged.
    is_stable: bool


def softmax_at(node: Node) -> Softmax | None:
    """Returns the softmax whose weights come from this node, if there is one."""
    if node.name != "exp":
        return None
    powers = Placed(node.outputs[0], fresh(node.outputs[0].shape))
    return _as_quotient(powers) or _as_difference(powers)


def _as_quotient(powers: Placed) -> Softmax | None:
    """`exp(x) / sum(exp(x))`, or the product with the sum's inverse."""
    for user in powers.value.users:
        if user.name == "transpose" and (found := _as_quotient(powers.moved(user))):
            return found
        if user.name not in ("div", "mul") or user.outputs[0].shape != powers.value.shape:
            continue
        weights = powers.beside(user.outputs[0])
        first, second = weights.operands()
        if user.name == "mul":
            second = _inverse_of(second if first.value is powers.value else first)
        elif first.value is not powers.value:
            continue
        if second and (keys := _summed(second, powers)):
            exponent = powers.source().operands()[0]
            logits = _without_peak(exponent, keys)
            return Softmax(logits or exponent, weights, keys, logits is not None)
    return None


def _as_difference(weights: Placed) -> Softmax | None:
    """`exp(x - log(sum(exp(x - shift))) - shift)`, which `log_softmax` and `logsumexp` give."""
    exponent = weights.operands()[0].bare()
    if exponent.value.made_by != "sub":
        return None
    x, total = exponent.operands()
    for log, shift in _terms(total.bare()):
        if log.value.made_by != "log":
            continue
        total = log.operands()[0].source("abs", *MARKS)
        if total.value.made_by != "reduce_sum" or total.value.operands[0].shape != x.value.shape:
            continue
        powers = x.beside(total.value.operands[0])
        if powers.value.made_by != "exp" or not (keys := _summed(total, powers)):
            continue
        inner = powers.operands()[0].bare()
        if shift is None and are_equal(inner, x):
            logits = _without_peak(x, keys)
            return Softmax(logits or x, weights, keys, logits is not None)
        if shift and inner.value.made_by == "sub" and not shift.varies_along(keys):
            pairs = zip(inner.operands(), (x, shift), strict=True)
            if all(are_equal(*pair) for pair in pairs) and _is_peak(shift, x, keys):
                return Softmax(x, weights, keys, False)
    return None


def _terms(total: Placed) -> Iterator[tuple[Placed, Placed | None]]:
    yield total, None
    if total.value.made_by == "add":
        first, second = (each.bare() for each in total.operands())
        yield from ((first, second), (second, first))


def _inverse_of(x: Placed) -> Placed | None:
    x = x.bare()
    if x.value.made_by == "div" and number(x.value.operands[0]) == 1:
        return x.operands()[1]
    node = x.value.node
    return (
        x.operands()[0] if node and node.name == "integer_pow" and node.params["y"] == -1 else None
    )


def _reduced(result: Placed, name: str, like: Placed) -> tuple[Placed, Group] | None:
    """Returns the operand and axes of a reduction whose rows line up with those of `like`."""
    node = result.value.node
    if node is None or node.name != name:
        return None
    like = next((x for x in like.earlier(*MARKS) if x.value is node.inputs[0]), like)
    if node.inputs[0].shape != like.value.shape:
        return None
    axes = node.params["axes"]
    rest = [flat(group) for i, group in enumerate(like.layout) if i not in axes]
    if rest != [flat(group) for group in result.layout]:
        return None
    return like.beside(node.inputs[0]), flat(*(like.layout[i] for i in sorted(axes)))


def _summed(total: Placed, powers: Placed) -> Group | None:
    """Returns the axes over which `total` is the sum of `powers`."""
    if not (found := _reduced(_uncast(total), "reduce_sum", powers)):
        return None
    terms, keys = _uncast(found[0]), found[1]
    if terms.value.made_by == "select_n" and len(terms.value.operands) == 3:
        # `jnp.sum(where=)` leaves out terms that are 0 already.
        shown, zero, terms = terms.operands()
        logits = _without_peak(powers.source().operands()[0], keys)
        if number(zero.value) != 0 or logits is None or not _hides_wholly(logits.bare(), shown):
            return None
    return keys if _uncast(terms).is_at(powers.source()) else None


def _hides_wholly(logits: Placed, shown: Placed) -> bool:
    if logits.value.made_by != "select_n":
        return False
    condition, fill, *_ = logits.operands()
    return number(fill.value) == -math.inf and are_equal(condition, shown)


def _without_peak(exponent: Placed, keys: Group) -> Placed | None:
    """Returns `x` if the exponent is `x - max(x)`. A softmax and its gradient ignore that shift."""
    exponent = exponent.bare()
    if exponent.value.made_by != "sub":
        return None
    x, shift = exponent.operands()
    return x if _is_peak(shift, x, keys) else None


def _is_peak(shift: Placed, x: Placed, keys: Group) -> bool:
    peak = shift.source("stop_gradient", *MARKS).bare()
    name, operands = peak.value.made_by, peak.operands
    if name == "max":  # What `initial=-inf` leaves.
        rest = [each for each in operands() if number(each.value) != -math.inf]
        return len(rest) == 1 and _is_peak(rest[0], x, keys)
    if name == "select_n" and peak.value.operands[0].made_by == "is_finite":  # As in `logsumexp`.
        finite, zero, peak = operands()
        is_guard = number(zero.value) == 0 and finite.operands()[0].is_at(peak)
        return is_guard and _is_peak(peak, x, keys)
    found = _reduced(peak, "reduce_max", x)
    return found is not None and set(found[1]) == set(flat(keys)) and are_equal(found[0], x)


def _uncast(x: Placed) -> Placed:
    x = x.bare()
    is_rounding = x.value.made_by == _CAST and x.value.is_wide_float
    return _uncast(x.operands()[0]) if is_rounding and x.value.operands[0].is_wide_float else x
