"""What linen and nnx share in converting a model that uses Flax's layers."""

import functools
from collections.abc import Callable
from typing import Any

from jaxdrop._accelerate.draws import draws
from jaxdrop._accelerate.program import needed_for
from jaxdrop._accelerate.report import AccelerationReport
from jaxdrop._flax.tracing import Trace, format_path

UNCHECKED = "unchecked"
_ADVICE = "jaxdrop.accelerate also reaches masks and attention that are written by hand."


class ConversionReport(AccelerationReport):
    """What `convert` replaces in a model, and what it leaves. Print it to read it.

    Attributes:
        replaced: What runs on jaxdrop after `convert`, by the path of its module.
        left: Each layer that is not converted, by its path, and each random draw that is not
            jaxdrop's, by its file and line. If the call could not show every draw, the entry
            "unchecked" says what to pass. So it is empty only if nothing is left.
    """

    def __repr__(self) -> str:
        has_unconverted_draws = any(path != UNCHECKED for path in self.left)
        return super().__repr__() + (f"\n{_ADVICE}" if has_unconverted_draws else "")


def add_layer(
    report: ConversionReport, path: tuple[Any, ...], description: str, replaced: bool
) -> None:
    """Lists a layer or an attention function."""
    (report.replaced if replaced else report.left)[format_path(path)] = description


def add_draws(report: ConversionReport, trace: Trace) -> None:
    """Lists the draws that are not jaxdrop's, and any reason why the trace may lack some."""
    left: dict[str, dict[str, None]] = {}
    # Draws that reach no output, such as the weights of a layer that is built and then loaded,
    # are never computed.
    for draw in draws(needed_for(trace.program, range(len(trace.program.outvars)))):
        if not draw.is_ours:
            left.setdefault(draw.place, {})[draw.what] = None
    report.left |= {place: ", ".join(descriptions) for place, descriptions in left.items()}
    if trace.layers.evaluating:
        path, flag = next(iter(trace.layers.evaluating.items()))
        layer = "The model" if path == "." else f"The layer {path}"
        report.left[UNCHECKED] = f"{layer} has {flag}. Use deterministic=False to list every draw."
    elif not any(draws(trace.program)):
        report.left[UNCHECKED] = "This call draws nothing. If the model has dropout, make it train."


def get_replacement_attention(
    function: Any, flax_function: Callable[..., Any], jaxdrop_function: Callable[..., Any]
) -> Any:
    """Returns `jaxdrop_function` for either function or a partial of one, and otherwise None."""
    if function is flax_function or function is jaxdrop_function:
        return jaxdrop_function
    is_partial = isinstance(function, functools.partial) and function.func in (
        flax_function,
        jaxdrop_function,
    )
    if is_partial and not function.args:
        return functools.partial(jaxdrop_function, **function.keywords)
    return None


def is_from_jaxdrop(value: Any) -> bool:
    """Returns whether a module or function, or what a partial wraps, comes from jaxdrop."""
    return str(getattr(getattr(value, "func", value), "__module__", "")).startswith("jaxdrop.")
