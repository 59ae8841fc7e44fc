"""Lists what a plan replaces and leaves, by file and line."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator

from jaxdrop._accelerate.draws import Chain, described, draws_of
from jaxdrop._accelerate.plan import Plan

DIFFERENTIATED = "differentiated"


@dataclasses.dataclass(repr=False)
class AccelerationReport:
    """What is switched to jaxdrop, and what is left. Print it to read it.

    Attributes:
        replaced: The masks and the attention that are replaced, by their file and line.
        left: Each other random draw and attention, by its file and line, with the reason. The
            entry "differentiated" says that the function already holds its backward pass.
    """

    replaced: dict[str, str] = dataclasses.field(default_factory=dict)
    left: dict[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"replaced {path}: {what}" for path, what in self.replaced.items()]
        lines += [f"left     {path}: {what}" for path, what in self.left.items()]
        return "\n".join(lines) or "nothing to replace, and nothing left"


def report_on(plan: Plan) -> AccelerationReport:
    """Returns the report on the plan for a whole function."""
    report = AccelerationReport()
    counts: dict[tuple[bool, str], Counter[str]] = defaultdict(Counter)
    for is_replaced, place, what in _entries(plan, ()):
        counts[is_replaced, place][what] += 1
    for (is_replaced, place), kinds in counts.items():
        each = (what if count == 1 else f"{what} ({count} times)" for what, count in kinds.items())
        (report.replaced if is_replaced else report.left)[place] = "; ".join(each)
    if plan.survey.is_differentiated:
        report.left[DIFFERENTIATED] = (
            "The function was already differentiated, so its backward pass stores what it did. "
            "Accelerate the loss, and take the gradient of that."
        )
    return report


def _entries(plan: Plan, outer: Chain) -> Iterator[tuple[bool, str, str]]:
    fused = {site.draw for site in plan.sites.values()}
    for node in plan.survey.opened:
        chain = (*node.chain, *outer)
        if node in plan.sites:
            what = "attention with dropout" if plan.sites[node].dropout else "attention"
            yield True, described(chain).place, what
        elif node in plan.masks:
            if node not in fused:
                yield True, described(chain).place, "mask"
        elif node in plan.reasons:
            place, what, _ = described(chain)
            what = "attention" if node.name == "exp" else what
            yield False, place, f"{what}, since {plan.reasons[node]}"
        elif node in plan.inner:
            for inner in plan.inner[node]:
                yield from _entries(inner, chain)
        else:
            is_custom = node.name.startswith("custom_")
            reason = "it is under a custom derivative" if is_custom else "it is no bernoulli mask"
            for draw in draws_of(chain):
                if not draw.is_ours:
                    yield False, draw.place, f"{draw.what}, since {reason}"
