"""Finds the masks and the attention in one program, and in each program nested in it."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from jaxdrop._accelerate.graph import Graph, Node, Unproven
from jaxdrop._accelerate.logits import NoProduct
from jaxdrop._accelerate.masks import Bernoulli, bernoulli_at
from jaxdrop._accelerate.nesting import programs, used_results
from jaxdrop._accelerate.site import Site, has_fixed_size, read_site
from jaxdrop._accelerate.softmax import softmax_at
from jaxdrop._accelerate.weights import read_weights

# JAX traces a jitted function or a loop's body once, and so it is surveyed and compiled once.
_SURVEYS: "weakref.WeakKeyDictionary[Any, dict[Any, Survey]]" = weakref.WeakKeyDictionary()


class Survey:
    """All that can be learned of a program without knowing who calls it.

    Attributes:
        nodes: Those that matter to the results that are used, or that have effects.
        masks, sites: What could be replaced. A site is listed under its softmax's exponential.
        reasons: Why the other masks and softmaxes cannot be.
        plans: The plans that have been made for it.
    """

    def __init__(
        self, program: Any, used: tuple[bool, ...] | None = None, arguments: Iterable[Any] = ()
    ) -> None:
        self.graph = graph = Graph(program, arguments)
        flags = used or (True,) * len(graph.outputs)
        self.outputs = [x for x, is_used in zip(graph.outputs, flags, strict=True) if is_used]
        self.nodes, values = graph.needed(self.outputs)
        self.masks: dict[Node, Bernoulli] = {}
        self.sites: dict[Node, Site] = {}
        self.reasons: dict[Node, str] = {}
        self.inner: dict[Node, tuple[Survey, ...]] = {}
        self.plans: dict[Any, Any] = {}
        for node in self.nodes:
            if nested := programs(node):
                results = used_results(node, tuple(x in values for x in node.outputs))
                self.inner[node] = tuple(_cached(each, results) for each in nested)
            try:
                if mask := bernoulli_at(node):
                    self.masks[node] = mask
            except Unproven as reason:
                self.reasons[node] = str(reason)
        self.opened = self._opened()
        live = set(self.opened)
        for node in self.opened:
            self._read_softmax(node, live)
        self.is_differentiated = any(map(_is_transposed, self.nodes)) or any(
            inner.is_differentiated for inner in self.children()
        )
        self.all_masks: frozenset[Node] = frozenset(self.masks).union(
            *(inner.all_masks for inner in self.children())
        )

    def children(self) -> Iterator["Survey"]:
        return (survey for surveys in self.inner.values() for survey in surveys)

    def _opened(self) -> list[Node]:
        """Returns `nodes`, with the insides of each small call in place of the call."""
        running, values, nodes = set(self.nodes), set(self.outputs), []
        for node in reversed(self.graph.nodes):
            is_call = any(x.node is not node for x in node.outputs)
            if not is_call and (node in running or not values.isdisjoint(node.outputs)):
                nodes.append(node)
                values.update(node.inputs)
        return nodes[::-1]

    def _read_softmax(self, node: Node, live: set[Node]) -> None:
        softmax = softmax_at(node) if all(map(has_fixed_size, node.outputs)) else None
        if softmax is None:
            return
        try:
            self.sites[node] = read_site(softmax, self.masks, live)
        except NoProduct as reason:
            try:  # A softmax with no product on either side is no attention at all.
                read_weights(softmax.weights, softmax.keys, live)
                self.reasons[node] = str(reason)
            except Unproven:
                pass
        except Unproven as reason:
            self.reasons[node] = str(reason)


def _cached(program: Any, used: tuple[bool, ...] | None) -> Survey:
    surveys = _SURVEYS.setdefault(program, {})
    if used not in surveys:
        surveys[used] = Survey(program, used)
    return surveys[used]


def _is_transposed(node: Node) -> bool:
    """Returns whether a node is part of a backward pass."""
    stacks = (equation.source_info.name_stack.stack for equation in node.chain)
    scopes = (scope for stack in stacks for scope in stack)
    return any(type(x).__name__ == "Transform" and x.name == "transpose" for x in scopes)
