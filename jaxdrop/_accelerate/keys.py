"""Follows how PRNG keys are derived, to tell which of them may be equal.

A key is named by the value that it comes from, and by one level of steps for each `split` or
`fold_in` since. Two keys from one root are taken to be equal unless some step parts them. Other
keys may still happen to be equal, and `are_proved_apart` says when they cannot be.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from jaxdrop._accelerate.graph import MARKS, MOVES, Node, Value

_SAME = MARKS | {"random_wrap", "random_unwrap", "random_clone", "convert_element_type"}
_SAME |= {"stop_gradient", "device_put", "optimization_barrier"}
_MIXING = {"select_n", "concatenate", "stack", "gather", "dynamic_slice", "dynamic_update_slice"}
_MIXING |= {"rev", "pad", "scatter", "tile", "all_gather", "ppermute", "all_to_all"}

BLUR = ("blur",)  # A step after which equal elements may be anywhere.
EACH, SHARD = ("each",), ("shard",)  # The part that one round of a scan gets, or one shard.
_ZERO = "zero"  # The root of literals.
_LONGEST_SPLIT = 2**24


class Name(NamedTuple):
    root: Hashable
    levels: tuple[tuple[Any, ...], ...] = ((),)
    offset: int = 0  # What has been added to a counter.

    def then(self, step: Any) -> "Name":
        return self._replace(levels=(*self.levels[:-1], (*self.levels[-1], step)))

    def child(self, step: Any) -> "Name":
        return self._replace(levels=(*self.levels, (step,)))

    @property
    def is_literal(self) -> bool:
        return self.root == _ZERO and len(self.levels) == 1

    @property
    def is_steady(self) -> bool:
        """Whether it is the same in every round of a loop, and on every shard."""
        is_given = not isinstance(self.root, tuple)
        return is_given and not {BLUR, EACH, SHARD}.intersection(self.levels[0])


Names = frozenset[Name]  # All that a value may be.


def may_hold_key(value: Value) -> bool:
    """Returns whether a value may be a key, its raw data, or a number that is folded into one."""
    return value.is_of(jax.dtypes.prng_key) or value.is_of(np.integer)


def name_of_given(value: Value) -> Names:
    """Names a value that nothing in the program computes."""
    given = value.given
    is_literal = given is not None and not isinstance(given, jax.Array | jax.Ref | Tracer)
    if is_literal and value.is_of(np.integer):
        array = np.asarray(given)
        name = Name(array.tobytes()) if array.shape else Name(_ZERO, offset=int(array))
        return frozenset({name})
    return frozenset({Name(value if given is None else id(given))})


def names_after(node: Node, operands: Sequence[Names], roots: dict[Any, int]) -> list[Names]:
    """Names a node's results. `roots` numbers the computations that are not understood."""
    name, params, shape = node.name, node.params, node.inputs and node.inputs[0].shape
    if name in _SAME:
        return list(operands[: len(node.outputs)])
    if name == "random_split":
        step = "split", shape, tuple(params["shape"][1:])  # A longer split begins as a shorter one.
        return [frozenset(x.child(step) for x in operands[0])]
    if name == "random_fold_in":
        pairs = itertools.product(*operands)
        return [frozenset(key.child(("fold", data, node.inputs[1].shape)) for key, data in pairs)]
    if name == "add" and any(all(x.is_literal for x in names) for names in operands):
        pairs = (sorted(pair, key=lambda x: x.is_literal) for pair in itertools.product(*operands))
        return [frozenset(x._replace(offset=x.offset + added.offset) for x, added in pairs)]
    if name in _MIXING:
        dtype = node.outputs[0].dtype
        pairs = zip(node.inputs, operands, strict=True)
        data = (x for value, names in pairs if value.dtype == dtype for x in names)
        return [frozenset(x.then(BLUR) for x in data)] * len(node.outputs)
    if steps := _selections(node):
        return [frozenset(x.then(step) for x in operands[0]) for step in steps]
    computation = name, str(params), *operands
    numbers = (roots.setdefault((i, computation), len(roots)) for i in range(len(node.outputs)))
    return [frozenset({Name(("computed", number))}) for number in numbers]


def may_be_equal(a: Name, b: Name, or_descendant: bool = False) -> bool:
    """Returns whether `b` may hold a key of `a`, or if asked, one that is derived from it."""
    if a.root != b.root or a.offset != b.offset or len(b.levels) < len(a.levels):
        return False
    if len(b.levels) > len(a.levels) and not or_descendant:
        return False
    return not any(map(_are_apart, a.levels, b.levels))


def are_proved_apart(a: Name, b: Name, or_descendant: bool = False) -> bool:
    """Returns whether two keys that `may_be_equal` parts differ whatever their roots hold."""
    levels = a.levels[1:], b.levels[1:]
    is_one_root = a.is_steady and a._replace(levels=a.levels[0]) == b._replace(levels=b.levels[0])
    if is_one_root and len(a.levels) != len(b.levels):
        return True
    if or_descendant and not is_one_root:
        return False
    return any(map(_surely_part, *map(reversed, levels)))


def _surely_part(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Returns whether two levels lead to different keys even from the same key."""
    a, b = first[0], second[0]
    if not _are_apart(first, second):
        return False
    if a[0] == b[0] == "fold":  # The counters of a batch, or of a loop, may overlap.
        return all(x[1].is_literal or (x[1].is_steady and not x[2]) for x in (a, b)) and a != b
    if a[0] != b[0] or not a[1]:
        return True
    # So may the keys of a batch, so only the axes that `split` added count.
    picks = first[1], second[1]
    return all(x[0] == "slice" and all(axis >= len(a[1]) for axis, *_ in x[1]) for x in picks)


def _selections(node: Node) -> list[Any]:
    """Returns a step for each result of a node that picks or rearranges elements statically."""
    params, shape = node.params, node.inputs[0].shape if node.inputs else ()
    if node.name == "slice" and set(params["strides"] or ()) - {1}:
        return [("strided", shape, str(params))]
    if node.name == "slice":
        ranges = enumerate(zip(params["start_indices"], params["limit_indices"], strict=True))
        return [("slice", tuple((i, *ends) for i, ends in ranges if ends != (0, shape[i])))]
    if node.name in ("split", "unstack"):
        sizes = params.get("sizes", (1,) * len(node.outputs))
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [("slice", ((params["axis"], *each),), node.name) for each in ends]
    if node.name == "broadcast_in_dim" and np.prod(shape) != np.prod(node.outputs[0].shape):
        return [BLUR]
    return [(node.name, shape, str(params))] if node.name in MOVES else []


def _are_apart(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Returns whether two levels part ways, at their first difference, to different keys."""
    for a, b in zip(first, second, strict=False):
        if BLUR in (a, b):
            return False
        if a == b:
            continue
        if a[0] == b[0] == "slice":
            pairs = itertools.product(a[1], b[1])
            return any(x[0] == y[0] and (x[2] <= y[1] or y[2] <= x[1]) for x, y in pairs)
        if a[0] == b[0] == "fold":
            is_one_counter = a[1][:2] == b[1][:2] or (a[1].is_literal and b[1].is_literal)
            return is_one_counter and a[1].offset != b[1].offset
        if {a[0], b[0]} == {"split", "fold"}:  # `split(key)[i]` is `fold_in(key, i)`.
            fold, split = (a, second) if a[0] == "fold" else (b, first)
            return fold[1].is_literal and not _may_pick(split, fold[1].offset)
        return False
    return False


def _may_pick(level: tuple[Any, ...], index: int) -> bool:
    """Returns whether a level that begins with a split may hold the key with this index."""
    _, batch, rest = level[0]
    pick: Any = level[1] if len(level) > 1 else BLUR
    if rest or pick[0] != "slice":
        return index % 2**32 < _LONGEST_SPLIT
    return all(start <= index % 2**32 < end for axis, start, end in pick[1] if axis == len(batch))
