"""Finds the masks that may share a key with another draw, and so must go on agreeing with it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from jaxdrop._accelerate.draws import is_generator, is_sampler_call
from jaxdrop._accelerate.graph import Node, Value
from jaxdrop._accelerate.keys import (
    BLUR,
    EACH,
    SHARD,
    Name,
    Names,
    are_proved_apart,
    may_be_equal,
    may_hold_key,
    name_of_given,
    names_after,
)
from jaxdrop._accelerate.nesting import scan_counts
from jaxdrop._accelerate.program import equations, nested
from jaxdrop._accelerate.survey import Survey

_HIDING = frozenset({"new_ref", "swap", "pure_callback", "io_callback", "ffi_call"})


class Sharing(NamedTuple):
    """Masks from one key agree if all come from our generator, or all from JAX's."""

    tied: frozenset[Node]  # To a draw that stays JAX's, so they must stay too.
    shared: frozenset[Node]  # With another mask, so they cannot be the one that `attention` makes.

    def within(self, survey: Survey) -> "Sharing":
        return Sharing(self.tied & survey.all_masks, self.shared & survey.all_masks)


class _Use(NamedTuple):
    node: Node
    name: Name
    is_hidden: bool  # Whether code that cannot be read gets the key, and may derive others from it.


def find_sharing(
    survey: Survey, tied: Set[Node] = frozenset(), shared: Set[Node] = frozenset()
) -> Sharing:
    """Compares the keys of all the draws of a whole program, and adds to what is known."""
    masks = survey.all_masks
    if not masks:
        return Sharing(masks, masks)
    walk = _Walk()
    walk.through(survey, [name_of_given(value) for value in survey.graph.inputs])
    partners: dict[Node, set[Node]] = defaultdict(set)
    for uses in walk.uses.values():
        for a, b in itertools.permutations(uses, 2):
            is_pair = b.node in masks and a.node is not b.node
            if is_pair and may_be_equal(a.name, b.name, a.is_hidden):
                partners[b.node].add(a.node)
    free = set(masks - tied)
    while tied := {node for node in free if not partners[node] <= free}:
        free -= tied
    # A program that was differentiated may draw again, in its backward pass, from a stored key.
    shared = {x for x in free if survey.is_differentiated or partners[x] or x in shared}
    return Sharing(masks - free, frozenset(shared))


def doubtful_pairs(survey: Survey, forms: Mapping[Node, Any]) -> Iterator[tuple[Node, Node]]:
    """Yields each of our masks with each draw that would disagree with it, given an equal key.

    Nothing tells whether two arguments hold one key, nor what a loop's counter will reach. So draws
    of one shape must be made alike, unless their keys are proved to differ.

    Args:
        survey: The whole program.
        forms: How each of our masks is drawn. Any other draw is JAX's.
    """
    walk = _StrictWalk()
    walk.through(survey, [name_of_given(value) for value in survey.graph.inputs])
    groups: dict[Any, dict[Any, list[_Use]]] = defaultdict(lambda: defaultdict(list))
    for use in itertools.chain(*walk.uses.values()):
        for shape in _drawn_shapes(use.node):
            groups[shape][forms.get(use.node)].append(use)
    for by_form in groups.values():
        for theirs, ours in itertools.permutations(by_form, 2):
            for a, b in itertools.product(by_form[theirs], by_form[ours] if ours else ()):
                if not are_proved_apart(a.name, b.name, a.is_hidden):
                    yield b.node, a.node


def _drawn_shapes(node: Node) -> set[tuple[int, ...]]:
    """Returns the shape of each draw in a node, for one key and without axes of size 1."""
    inner = itertools.chain([node.equation], *map(equations, nested(node.equation)))
    shapes = (each.params["shape"] for each in inner if each.primitive.name == "random_bits")
    return {tuple(size for size in shape if size != 1) for shape in shapes}


class _Walk:
    """Names the keys of a program, and notes which node draws from which."""

    def __init__(self) -> None:
        self.uses: dict[Any, set[_Use]] = defaultdict(set)  # By the root of the key.
        self.roots: dict[Any, int] = {}

    def through(self, survey: Survey, inputs: Sequence[Names]) -> list[Names]:
        names = dict(zip(survey.graph.inputs, inputs, strict=True))

        def read(value: Value) -> Names:
            return names.get(value) or name_of_given(value)

        for node in survey.opened:
            if node in survey.inner:
                results = self._nested(node, survey.inner[node], list(map(read, node.inputs)))
            else:
                for value in filter(may_hold_key, node.inputs):
                    self._note(node, read(value))
                if not any(map(may_hold_key, node.outputs)):
                    continue
                results = names_after(node, list(map(read, node.inputs)), self.roots)
            names.update(zip(node.outputs, results, strict=True))
        return list(map(read, survey.graph.outputs))

    def _note(self, node: Node, names: Names) -> None:
        is_draw = is_generator(node.equation) or is_sampler_call(node.equation)
        # A derivative rule is traced later, and a reference may be read anywhere.
        is_hidden = any(nested(node.equation)) or node.name in _HIDING
        if is_draw or is_hidden:
            for name in names:
                self.uses[name.root].add(_Use(node, name, not is_draw))

    def _nested(self, node: Node, inner: Sequence[Survey], operands: list[Names]) -> list[Names]:
        if node.name == "cond":
            branches = [self.through(survey, operands[1:]) for survey in inner]
            return [frozenset().union(*each) for each in zip(*branches, strict=True)]
        if node.name == "while":
            tests, steps = node.params["cond_nconsts"], node.params["body_nconsts"]
            constants, start = operands[tests : tests + steps], operands[tests + steps :]
            results = self._loop(inner[1], constants, start, [])
            results = [a | b for a, b in zip(start, results, strict=True)]
            self.through(inner[0], operands[:tests] + results)
            return results
        if node.name == "scan":
            first, carried = scan_counts(node)
            scanned = [_then(names, EACH) for names in operands[first + carried :]]
            results = self._loop(inner[0], operands[:first], operands[first:][:carried], scanned)
            return results[:carried] + [_then(names, BLUR) for names in results[carried:]]
        if node.name == "shard_map":
            results = self.through(inner[0], [_then(names, SHARD) for names in operands])
            return [_then(names, BLUR) for names in results]
        return self.through(inner[0], operands)

    def _loop(
        self, body: Survey, constants: list[Names], start: list[Names], scanned: list[Names]
    ) -> list[Names]:
        """Follows two rounds, which shows what one round shares with the next."""
        variables = body.graph.inputs[len(constants) :]
        carry = [  # A counter that starts at a literal may reach any other literal.
            name_of_given(value) if all(name.is_literal for name in names) else names
            for value, names in zip(variables, start, strict=False)
        ]
        first = self.through(body, constants + carry + scanned)
        second = self.through(body, constants + first[: len(start)] + scanned)
        stacked = zip(first[len(start) :], second[len(start) :], strict=True)
        return second[: len(start)] + [a | b for a, b in stacked]


class _StrictWalk(_Walk):
    """Takes what a loop carries to be anything, so that its names hold for all its rounds."""

    def _loop(
        self, body: Survey, constants: list[Names], start: list[Names], scanned: list[Names]
    ) -> list[Names]:
        carry = [frozenset({Name(("carried", object()))}) for _ in start]
        return self.through(body, constants + carry + scanned)


def _then(names: Names, step: Any) -> Names:
    return frozenset(name.then(step) for name in names)
