"""What is particular to each equation that holds programs: calls, loops, branches and shards."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdrop._accelerate.draws import is_sampler_call
from jaxdrop._accelerate.graph import Node

_PARAMETERS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "scan", "shard_map"), ("jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "closed_call": ("call_jaxpr",),
}


def programs(node: Node) -> tuple[Any, ...]:
    """Returns the programs of a node that may be rewritten: not those with a derivative rule."""
    if node.name == "cond":
        return tuple(node.params["branches"])
    names = () if is_sampler_call(node.equation) else _PARAMETERS.get(node.name, ())
    return tuple(node.params[name] for name in names)


def scan_counts(node: Node) -> tuple[int, int]:
    """Returns how many of a scan's operands are constant, and how many are carried."""
    body = node.params["jaxpr"].jaxpr

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(len(x.shape) == len(getattr(var.aval, "shape", ())) for x, var in pairs)

    carried = unscanned(node.outputs, body.outvars)
    return unscanned(node.inputs, body.invars) - carried, carried


def used_results(node: Node, used: tuple[bool, ...]) -> tuple[bool, ...] | None:
    """Returns which results of a node's programs matter, given which of its own do, or None."""
    if node.name == "scan":
        _, carried = scan_counts(node)
        return (True,) * carried + used[carried:]
    return None if node.name == "while" else used


def run_with(
    node: Node, functions: Sequence[Callable[..., Any] | None], operands: Sequence[Any]
) -> list[Any]:
    """Runs a node with these functions for its programs. None leaves a program as it is."""
    params = node.params
    if node.name == "shard_map":  # Its body can be traced only on its mesh.
        body: Any = functions[0]
        sharded = jax.shard_map(
            lambda *operands: tuple(body(*operands)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        with node.equation.ctx.manager:
            return list(sharded(*operands))
    with node.equation.ctx.manager:
        pairs = zip(programs(node), functions, strict=True)
        new = tuple(old if function is None else _traced(function, old) for old, function in pairs)
    if node.name == "cond":
        return node.run(operands, branches=new)
    return node.run(operands, **dict(zip(_PARAMETERS[node.name], new, strict=True)))


def _traced(function: Callable[..., Any], like: Any) -> Any:
    """Traces a jitted function, which keeps its constants to itself, to a program like another."""
    program = jax.make_jaxpr(function)(*(var.aval for var in getattr(like, "jaxpr", like).invars))
    return program if hasattr(like, "jaxpr") else program.jaxpr
