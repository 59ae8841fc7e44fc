"""Decides what to replace in a program, and runs it with the replacements."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdrop._accelerate.fused import attend
from jaxdrop._accelerate.graph import Node, Value
from jaxdrop._accelerate.masks import draw_mask, seeds_from
from jaxdrop._accelerate.nesting import run_with
from jaxdrop._accelerate.redrawing import Use, apply_use, find_uses
from jaxdrop._accelerate.sharing import Sharing, doubtful_pairs, find_sharing
from jaxdrop._accelerate.site import Site
from jaxdrop._accelerate.survey import Survey
from jaxdrop._accelerate.weights import SECOND_USE
from jaxdrop._core.axes import make_zeros_from_aval

_TIED = "its key may also go to a draw or a custom derivative that stays as it is; split the key"
_SHARED = "its dropout key may also be used by another draw; split the key"
_SECOND_MASK = "its dropout mask is also returned or used elsewhere, so it must be built"
_DIFFERENTIATED = "the function was already differentiated"


class Plan:
    """The replacements in one program.

    Attributes:
        masks, sites: What is replaced. `reasons` says why the rest is not.
        nodes: What is left to run.
    """

    def __init__(self, survey: Survey, sharing: Sharing, is_differentiated: bool) -> None:
        self.survey = survey
        self.reasons = survey.reasons | {
            node: _TIED for node in survey.masks if node in sharing.tied
        }
        self.masks = {node: x for node, x in survey.masks.items() if node not in sharing.tied}
        self.sites = dict(survey.sites)
        self.inner = {
            node: tuple(_cached(each, sharing, is_differentiated) for each in surveys)
            for node, surveys in survey.inner.items()
        }
        self._uses: dict[Node, Use] = find_uses(survey.nodes, self.masks)
        for node, site in survey.sites.items():
            if site.draw in sharing.tied or site.draw in sharing.shared:
                self._leave(node, _DIFFERENTIATED if is_differentiated else _SHARED)
        while self._leave_second_uses():
            pass
        inner = (plan for plans in self.inner.values() for plan in plans)
        self.changes: bool = bool(self.masks or self.sites) or any(x.changes for x in inner)

    def forms(self) -> dict[Node, Any]:
        """Returns how each replaced mask is drawn, at any depth."""
        forms: dict[Node, Any] = dict.fromkeys(self.masks, "plain")
        forms |= {site.draw: site.mask_form for site in self.sites.values() if site.draw}
        for plans in self.inner.values():
            for plan in plans:
                forms |= plan.forms()
        return forms

    def _leave(self, node: Node, reason: str) -> None:
        del self.sites[node]
        self.reasons[node] = reason

    def _leave_second_uses(self) -> bool:
        """Gives up the sites whose weights or mask would be built anyway. Returns if any was."""
        self._products: dict[Node, Site] = {x.mixing.product: x for x in self.sites.values()}
        self.nodes, values = self.survey.graph.needed(self.survey.outputs, self._inputs)
        drawn = {
            draw for node in self.nodes if node in self._uses for draw in self._uses[node].draws
        }
        drawn.update(self.nodes)
        count, draws = len(self.sites), [site.draw for site in self.sites.values()]
        for node, site in list(self.sites.items()):
            if site.logits.product.outputs[0] in values:
                self._leave(node, SECOND_USE)
            elif site.draw and (site.draw in drawn or draws.count(site.draw) > 1):
                self._leave(node, _SECOND_MASK)
        return len(self.sites) < count

    def _inputs(self, node: Node) -> list[Value]:
        return (self._products.get(node) or self._uses.get(node) or node).inputs

    @functools.cached_property
    def function(self) -> Callable[..., Any] | None:
        """The rewritten program under `jax.jit`, or None if it is the original."""

        def accelerated(*inputs: Any) -> list[Any]:
            return self.run(*inputs)

        return jax.jit(accelerated) if self.changes else None

    def run(self, *inputs: Any) -> list[Any]:
        """Runs the rewritten program. A result that nobody uses may be zeros."""
        graph = self.survey.graph
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        last_use = {value: node for node in self.nodes for value in self._inputs(node)}
        last_use |= dict.fromkeys(graph.outputs)

        def read(value: Value) -> Any:
            return arrays[value] if value.given is None else value.given

        seeds_of = functools.cache(lambda node: seeds_from(read(node.inputs[0])))
        for node in self.nodes:
            operands = [read(value) for value in self._inputs(node)]
            for i, is_donated in enumerate(node.params.get("donated_invars", ())):
                # A replacement may read an array later than the equations that it stands for did.
                if is_donated and last_use[node.inputs[i]] is not node:
                    operands[i] = jnp.copy(operands[i])
            if node in self._products:
                results = [attend(self._products[node], operands)]
            elif node in self._uses:
                results = [apply_use(self._uses[node], self.masks, seeds_of, read)]
            elif node in self.masks:
                results = [draw_mask(self.masks[node], seeds_of(node), operands[1])]
            elif any(plan.changes for plan in self.inner.get(node, ())):
                results = run_with(node, [plan.function for plan in self.inner[node]], operands)
            else:
                results = node.run(operands)
            arrays.update(zip(node.outputs, results, strict=True))
            for value in self._inputs(node):  # Outside `jit`, this frees the array.
                if last_use[value] is node:
                    arrays.pop(value, None)
        is_there = [value in arrays or value.given is not None for value in graph.outputs]
        return [
            read(x) if is_so else make_zeros_from_aval(x.aval)
            for x, is_so in zip(graph.outputs, is_there, strict=True)
        ]


def plan_for(survey: Survey) -> Plan:
    """Returns the plan for a whole program, in which all draws that may share a key agree."""
    sharing = find_sharing(survey)
    while True:
        plan = Plan(survey, sharing, survey.is_differentiated)
        forms = plan.forms()
        if not (pairs := list(doubtful_pairs(survey, forms)) if forms else []):
            return plan
        tied = {mask for mask, other in pairs if other not in forms}
        shared = {mask for mask, _ in pairs}
        sharing = find_sharing(survey, sharing.tied | tied, sharing.shared | shared)


def _cached(survey: Survey, sharing: Sharing, is_differentiated: bool) -> Plan:
    context = sharing.within(survey), is_differentiated
    if context not in survey.plans:
        survey.plans[context] = Plan(survey, *context)
    return survey.plans[context]
