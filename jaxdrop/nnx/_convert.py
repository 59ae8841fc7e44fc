"""Converts an nnx model that uses Flax's layers."""

from collections.abc import Callable
from typing import Any, TypeVar

from flax import errors, nnx

from jaxdrop._core.arguments import describe_value
from jaxdrop._flax.conversion import (
    UNCHECKED,
    ConversionReport,
    add_draws,
    add_layer,
    get_replacement_attention,
    is_from_jaxdrop,
)
from jaxdrop._flax.tracing import Call, trace_arrays
from jaxdrop.linen._convert import convert as convert_linen
from jaxdrop.nnx._attention import attention_fn
from jaxdrop.nnx._graph import Path, find_stored_method, list_nodes
from jaxdrop.nnx._modules import Dropout
from jaxdrop.nnx._step import set_step
from jaxdrop.nnx._training import copy_for_training, record_layer_calls

Model = TypeVar("Model", bound=nnx.Module)


def convert(model: Model) -> Model:
    """Replaces each `nnx.Dropout` and stock attention function in `model`, and returns `model`.

    The model keeps its state, modes and sharing, so checkpoints and optimisers carry over.
    `conversion_report` lists what is replaced and what is left.

    Args:
        model: Any nnx module. It is modified in place.

    >>> import jaxdrop
    >>> from flax import nnx
    >>> model = jaxdrop.nnx.convert(nnx.Sequential(nnx.Dropout(0.1)))
    >>> isinstance(model.layers[0], jaxdrop.nnx.Dropout)
    True
    """
    check_model("convert", model)
    for path, node in list_nodes(model):
        _convert_node(ConversionReport(), path, node)
    return model


def conversion_report(
    model: nnx.Module, *args: Any, method: str | Callable[..., Any] | None = None, **kwargs: Any
) -> ConversionReport:
    """Returns what `convert(model)` replaces, and every layer and random draw that it leaves.

    A copy of the model is traced after `train()`, so nothing is computed and no state changes.

    Args:
        model: Any nnx module, converted or not.
        *args, **kwargs: Example arguments with which the model trains. Without them the model
            cannot be traced, and the report says that its draws are unchecked.
        method: What to call in place of `__call__`: a method's name, or a function whose first
            argument is the model.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> model = nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(0)))
    >>> jaxdrop.nnx.conversion_report(model, jnp.ones(4))
    replaced layers/0: Dropout
    """
    check_model("conversion_report", model)
    report, converted = ConversionReport(), nnx.clone(model)
    for path, node in list_nodes(converted):
        _convert_node(report, path, node)
    if not (args or kwargs or method):
        report.left[UNCHECKED] = "Pass example arguments for the model to list every draw."
        return report
    if (attribute := find_stored_method(model)) is not None:
        report.left[UNCHECKED] = (
            f"The attribute {attribute} is a bound method, which a copy of the model cannot trace. "
            "Call the method directly to list every draw."
        )
        return report

    def run() -> Any:
        copy, call = copy_for_training(converted, Call(args, kwargs))
        function = method if callable(method) else getattr(type(copy), method or "__call__")
        return function(copy, *call.args, **call.kwargs), nnx.state(copy)

    set_step(converted, 0)  # A scheduled layer cannot run without a step.
    try:
        with record_layer_calls() as layers:
            add_draws(report, trace_arrays(run, layers))
    except errors.TraceContextError:
        report.left[UNCHECKED] = (
            "The call updates a module that a function closes over, which a copy of the model "
            "cannot trace. Store the module itself to list every draw."
        )
    return report


def check_model(name: str, model: Any) -> None:
    """Raises unless `model` is an nnx module."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"{name}: model must be an nnx.Module, got {describe_value(model)}. "
            f"For a linen module, use jaxdrop.linen.{name}, and for any other model, "
            "jaxdrop.accelerate."
        )


def _convert_node(report: ConversionReport, path: Path, node: Any) -> None:
    if not isinstance(node, nnx.Module):
        return
    if type(node) in (nnx.Dropout, Dropout):
        _convert_dropout(node)
        add_layer(report, path, "Dropout", True)
    elif isinstance(node, nnx.Dropout) and not is_from_jaxdrop(node):
        add_layer(report, path, f"{type(node).__name__}, a subclass of Dropout", False)
    elif isinstance(node, nnx.bridge.ToNNX):
        node.to_nnx__module = module = convert_linen(node.to_nnx__module)
        add_layer(report, path, f"the layers in linen's {type(module).__name__}", True)
    for name, value in list(vars(node).items()):
        if replacement := get_replacement_attention(value, nnx.dot_product_attention, attention_fn):
            setattr(node, name, replacement)
            add_layer(report, (*path, name), "dot_product_attention", True)
        elif name == "attention_fn" and value is not None and not is_from_jaxdrop(value):
            add_layer(report, (*path, name), "a custom attention function", False)


def _convert_dropout(layer: Any) -> None:
    """Turns Flax's layer into jaxdrop's in place, which keeps every reference to a shared one."""
    template = Dropout(0.0, broadcast_dims=layer.broadcast_dims)
    missing = vars(template).keys() - vars(layer).keys()
    object.__setattr__(layer, "__class__", Dropout)
    for name in sorted({"broadcast_dims", *missing}):
        setattr(layer, name, getattr(template, name))
    layer.rate = layer.rate  # Adds the step variable if the rate is a schedule.
