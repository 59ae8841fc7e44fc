"""Makes the backward pass draw a mask again, instead of storing it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop._accelerate.graph import ELEMENTWISE, MOVES, Node, Value
from jaxdrop._accelerate.masks import Bernoulli, draw_mask

_LONGEST = 12


class Use(NamedTuple):
    """A node that applies masks to data, after the nodes that make its operands from the draws."""

    nodes: tuple[Node, ...]
    draws: tuple[Node, ...]
    others: tuple[Value, ...]  # The data, and any scalars.

    @property
    def inputs(self) -> list[Value]:
        return [*(value for draw in self.draws for value in draw.inputs), *self.others]


def find_uses(nodes: Sequence[Node], draws: Collection[Node]) -> dict[Node, Use]:
    """Returns each product or selection whose derivative would hold a mask, or an array of one."""
    recipes: dict[Value, tuple[Node, ...]] = {}  # For what is made of masks and scalars alone.
    uses = {}
    for node in nodes:
        before = (each for value in node.inputs for each in recipes.get(value, ()))
        recipe = (*dict.fromkeys(before), node)
        if node in draws:
            recipes[node.outputs[0]] = (node,)
        elif 1 < len(recipe) <= _LONGEST and (name := _arithmetic(node)):
            is_noise = all(value in recipes or not any(value.varies) for value in node.inputs)
            if is_noise:
                recipes[node.outputs[0]] = recipe
            elif name in ("select_n", "mul", "div") and node.outputs[0].is_of(jnp.inexact):
                steps = [each for each in recipe if each not in draws]
                others = (x for each in steps for x in each.inputs if x not in recipes)
                drawn = tuple(each for each in recipe if each in draws)
                uses[node] = Use(recipe, drawn, tuple(dict.fromkeys(others)))
    return uses


def _arithmetic(node: Node) -> str | None:
    """Returns the cheap operation that a node ends with, even if it is a call such as `where`."""
    name = node.outputs[0].made_by if len(node.outputs) == 1 else None
    is_cheap = node.name == name or node.params.get("name") == "_where"
    return name if is_cheap and (name in ELEMENTWISE or name in MOVES) else None


def apply_use(
    use: Use,
    masks: Mapping[Node, Bernoulli],
    seeds_of: Callable[[Node], Any],
    read: Callable[[Value], Any],
) -> Any:
    """Returns the result of a use. Its derivative keeps the seeds in place of the masks."""

    def compute(seeds: list[Any], chances: list[Any], others: list[Any]) -> Any:
        arrays = dict(zip(use.others, others, strict=True))
        for node, *operands in zip(use.draws, seeds, chances, strict=True):
            arrays[node.outputs[0]] = draw_mask(masks[node], *operands)
        for node in use.nodes:
            if node not in use.draws:
                (arrays[node.outputs[0]],) = node.run([arrays[x] for x in node.inputs])
        return arrays[use.nodes[-1].outputs[0]]

    # A barrier on the seeds alone is enough to keep XLA from merging the two draws.
    return jax.checkpoint(compute, prevent_cse=(True, False, False))(
        [seeds_of(node) for node in use.draws],
        [read(node.inputs[1]) for node in use.draws],
        [read(value) for value in use.others],
    )
