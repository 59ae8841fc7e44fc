"""Turns a site's masks and biases into the options of `attention`.

All of them are summed up by the offset: what the logits would be if the product were 0. Where a
`where` hides a key, its logit is the offset alone, and elsewhere the offset is a bias.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._accelerate.constants import are_equal, known, levels
from jaxdrop._accelerate.graph import Unproven
from jaxdrop._accelerate.layout import Placed, arranged, size_of
from jaxdrop._accelerate.logits import Step
from jaxdrop._accelerate.roles import Roles
from jaxdrop._accelerate.weights import Gate
from jaxdrop._core.noise import get_working_dtype

# A key whose offset is this far below another's is taken to have no weight, whatever the product.
_FAR, _FAR_IN_FLOAT16 = 9e5, 2.9e4
_MOST_MASKS = 6
# Where neighbouring floats lie about this far apart, adding a product changes little, or nothing.
_COARSE, _COARSEST = 4, 25

ARITHMETIC = {
    "mul": operator.mul,
    "div": operator.truediv,
    "add": operator.add,
    "sub": operator.sub,
}

Read = Callable[[Placed], Any]


class Hiding(NamedTuple):
    """What has been proved of the offset.

    Kinds:
        band: It is a constant that shows each query a band of keys, or all of them.
        selected, added: It is 0 or far below, by `where` alone or by addition alone.
        cleared: Hidden weights are set to 0 again after the softmax.
        general: It includes a bias.
    """

    kind: Literal["band", "selected", "added", "cleared", "general"]
    band: tuple[int, int] | None = None
    may_be_nan: bool = False  # Whether a row may be all -inf, and its weights then stay NaN.
    clears_nan: bool = False  # Whether those of its hidden keys do not.
    may_tie: bool = False  # Whether a bias may sink visible keys to the depth of hidden ones.


class Hidden(NamedTuple):
    """What to give `attention`, and the rows that need more. All are laid out as the weights."""

    mask: Array | None = None
    bias: Array | None = None
    blind: Array | None = None  # Their weights do not depend on the product.
    undefined: Array | None = None  # They are NaN.
    sunk: Array | None = None  # The visible keys that have weight in a blind row.


def prove_hiding(
    steps: Sequence[Step], gates: Sequence[Gate], roles: Roles, is_stable: bool
) -> Hiding:
    """Returns how keys are hidden, or raises if `attention` might give another result."""
    hides = [step for step in steps if step.kind == "hide"]
    adds = [step for step in steps if step.kind in ("add", "sub")]
    if len(hides) + len(adds) > _MOST_MASKS:
        raise Unproven("it has too many masks and biases")
    if gates and not (hides and all(_match(*pair) for pair in itertools.product(hides, gates))):
        raise Unproven("its weights are masked after the softmax, by another mask than before it")
    if not hides and not adds:
        return Hiding("band")
    far = _FAR_IN_FLOAT16 if any(step.dtype == np.float16 for step in steps) else _FAR
    shown, hidden, is_complete = _possible_offsets(steps)
    if not (hidden <= -far).all():
        raise Unproven(
            f"its mask puts {hidden.max():g} in place of a logit, which may still have weight"
        )
    every = np.union1d(shown, hidden)
    is_mask = is_complete and every[-1] == 0 and bool((np.diff(every) >= far).all())
    if is_mask and (band := _constant_band(steps, roles)):
        return Hiding("band", band)
    may_be_nan = bool(every[0] == -np.inf) or not is_complete
    if gates and adds and not (hidden == -np.inf).all():
        raise Unproven("it has a bias, and its weights are masked again after the softmax")
    is_cleared = any(gate.clears_nan for gate in gates)
    if not is_stable and not (is_cleared and not adds):
        raise Unproven("it has a mask or bias, and its softmax does not first subtract the peak")
    if gates:
        may_be_nan = may_be_nan and bool(adds or not is_cleared)
        return Hiding("cleared", may_be_nan=may_be_nan, clears_nan=is_cleared)
    if is_mask and not (hides and adds):
        return Hiding("selected" if hides else "added", may_be_nan=may_be_nan)
    finite = hidden[np.isfinite(hidden)]
    if (abs(shown[:, None] - finite) < far).any():
        raise Unproven("one mask selects and another adds about the same number, so they may tie")
    may_tie = bool(finite.size and adds) and not is_complete
    if may_tie and -finite.max() * min(map(_eps, adds)) < _COARSEST:
        raise Unproven(
            f"its mask puts {finite.max():g} in place of a logit, which its bias may also reach"
        )
    return Hiding("general", may_be_nan=may_be_nan, may_tie=may_tie)


def hide(hiding: Hiding, steps: Sequence[Step], read: Read, dtype: Any) -> Hidden:
    """Computes the arrays that stand for a site's masks and biases, for attention in `dtype`."""
    if hiding.kind == "band":
        return Hidden()
    offset, visible = _offset(jnp, steps, read)
    peak = lax.stop_gradient(offset).max(-1, keepdims=True)
    undefined = peak == -np.inf if hiding.may_be_nan else None
    if hiding.kind == "selected":  # A row that sees no key averages those hidden least deeply.
        return Hidden(offset == peak, None, peak < 0, undefined)

    def as_coarse(bias: Array | None) -> Array | None:
        return None if bias is None else _as_coarse(bias, peak, steps, read, dtype)

    if hiding.kind == "added":  # Such a row's products are rounded away, yet they get a gradient.
        return Hidden(offset == peak, as_coarse(peak), None, undefined)
    if hiding.kind == "cleared":
        bias, _ = _offset(jnp, [step for step in steps if step.kind != "hide"], read)
        if undefined is not None and hiding.clears_nan:
            undefined &= visible.any(-1, keepdims=True)
        return Hidden(visible, as_coarse(bias), None, undefined)
    if visible is None:
        return Hidden(None, as_coarse(offset), None, undefined)
    blind = (~visible & (offset == peak)).any(-1, keepdims=True)
    sunk = blind & (peak > -np.inf) & visible & (offset == peak) if hiding.may_tie else None
    return Hidden(visible | blind, as_coarse(offset), blind, undefined, sunk)


def _as_coarse(bias: Array, peak: Array, steps: Sequence[Step], read: Read, dtype: Any) -> Array:
    """Sinks each deep row further, to lose as much of its products as it did in a narrower type."""
    wide = jnp.finfo(get_working_dtype(dtype))
    first = next(i for i, step in enumerate(steps) if step.kind in ("add", "sub"))
    eps, last = max((_eps(step), i) for i, step in enumerate(steps) if i >= first)
    if eps <= wide.eps:
        return bias
    depth = lax.stop_gradient(_offset(jnp, steps[: last + 1], read)[0]).max(-1, keepdims=True)
    bias, peak, depth = (x.astype(wide.dtype) for x in (bias, peak, depth))
    is_deep = (depth * eps <= -_COARSE) & (peak > -np.inf)
    deeper = jnp.clip(depth * (eps / float(wide.eps)), wide.min, peak)
    return bias - jnp.where(is_deep, peak, 0) + jnp.where(is_deep, deeper, 0)


def _eps(step: Step) -> float:
    return float(jnp.finfo(step.dtype).eps)


def _offset(xp: Any, steps: Sequence[Step], read: Read) -> tuple[Any, Any]:
    """Returns the offset and where no `where` hides the product. None stands for 0 and for all."""
    offset = visible = None
    for step in steps:
        if offset is None and step.kind not in ("add", "sub", "hide"):
            continue
        operand: Any = step.operand and read(step.operand).astype(step.dtype)
        offset = xp.zeros((), step.dtype) if offset is None else offset.astype(step.dtype)
        if step.condition:
            shown = read(step.condition) == step.shows
            offset = xp.where(shown, offset, operand)
            visible = shown if visible is None else visible & shown
        elif step.kind != "cast":
            offset = -offset if step.kind == "neg" else ARITHMETIC[step.kind](offset, operand)
    return offset, visible


def _possible_offsets(steps: Sequence[Step]) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns the offsets of shown and of hidden keys, and whether every operand was known.

    Each operand's possible numbers get a dimension of their own. One that is unknown is left out.
    """
    options = {}
    for step in steps:
        if step.condition:
            options[id(step.condition)] = np.array([False, True])
        if step.operand:
            options[id(step.operand)] = levels(step.operand.value)
    if any(step.kind == "hide" and options[id(step.operand)] is None for step in steps):
        raise Unproven("what its mask puts in place of a logit is not a known number")
    unknown = {name for name, found in options.items() if found is None}
    neutral = {id(step.operand): [float(step.kind in ("mul", "div"))] for step in steps}
    columns = [neutral[name] if name in unknown else found for name, found in options.items()]
    grids = dict(zip(options, np.meshgrid(*columns, sparse=True), strict=True))
    read = []

    def grid(x: Placed) -> np.ndarray:
        read.append(id(x))
        return grids[id(x)]

    with np.errstate(all="ignore"):
        offset, visible = _offset(np, steps, grid)
    offset, visible = np.broadcast_arrays(
        offset.astype(float), True if visible is None else visible
    )
    return np.unique(offset[visible]), np.unique(offset[~visible]), unknown.isdisjoint(read)


def _constant_band(steps: Sequence[Step], roles: Roles) -> tuple[int, int] | None:
    """Returns how many keys each query sees on its left and right, if that tells all."""

    def read(x: Placed) -> np.ndarray:
        if (array := known(x.value)) is None:
            raise LookupError
        return arranged(np, array, x, roles.of_weights)

    try:
        with np.errstate(all="ignore"):
            shown = _offset(np, steps, read)[0] == 0
    except LookupError:
        return None
    queries, keys = size_of(roles.queries), size_of(roles.keys)
    if shown.all():
        return queries, keys
    if shown.shape[-2:] != (queries, keys) or not shown.any(-1).all():
        return None
    first = shown.reshape(-1, queries, keys)[0]
    left, right = queries - 1 - int(first[-1].argmax()), keys - 1 - int(first[0, ::-1].argmax())
    band = np.tri(queries, keys, right, bool) & ~np.tri(queries, keys, -left - 1, bool)
    return (left, right) if left >= 0 and (shown == band).all() else None


def _match(step: Step, gate: Gate) -> bool:
    condition, shows = step.condition, step.shows
    assert condition is not None
    while (condition := condition.bare()).value.made_by == "not":
        condition, shows = condition.operands()[0], not shows
    return shows == gate.keeps and are_equal(condition, gate.condition)
