"""Reports what `convert` does to a linen model."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from jaxdrop._flax.conversion import ConversionReport, add_draws, add_layer, is_from_jaxdrop
from jaxdrop._flax.tracing import format_path
from jaxdrop.linen._convert import check_module, convert, get_jaxdrop_attention, is_flax_dropout
from jaxdrop.linen._intercept import enable_interceptor
from jaxdrop.linen._tracing import (
    make_stream_keys,
    split_apply_arguments,
    trace_and_discover_streams,
)


def conversion_report(module: nn.Module, *args: Any, **kwargs: Any) -> ConversionReport:
    """Returns what `convert(module)` replaces, and every layer and random draw that it leaves.

    The model is traced, so nothing is computed and no variables are needed.

    Args:
        module: Any linen module.
        *args, **kwargs: Example arguments with which the model trains, such as `x, train=True`.
            `method` is as for `module.apply`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> jaxdrop.linen.conversion_report(nn.Dropout(0.1), jnp.ones(4), deterministic=False)
    replaced .: Dropout
    """
    check_module("conversion_report", module)
    report, converted = ConversionReport(), convert(module)
    _, call, options = split_apply_arguments(module, args, kwargs)
    method = options.get("method")

    def record_layer(next_call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer, function = context.module, vars(context.module).get("attention_fn")
        if is_flax_dropout(context):
            report.left.pop(format_path(layer.path), None)
            add_layer(report, layer.path, "Dropout", True)
        elif context.method_name == "__call__" and layer.scope is not None:
            if isinstance(layer, nn.Dropout) and not is_from_jaxdrop(layer):
                description = f"{type(layer).__name__}, a subclass of Dropout"
                add_layer(report, layer.path, description, False)
            if get_jaxdrop_attention(layer):
                add_layer(report, (*layer.path, "attention_fn"), "dot_product_attention", True)
            elif function is not None and not is_from_jaxdrop(function):
                description = "a custom attention function"
                add_layer(report, (*layer.path, "attention_fn"), description, False)
        return next_call(*args, **kwargs)

    def init() -> Any:
        rngs = make_stream_keys(("params", "dropout"), jax.random.key(0))
        return module.init(rngs, *call.args, method=method, **call.kwargs)

    def apply(rngs: dict[str, Array]) -> Any:
        variables = jax.tree.map(jnp.zeros_like, shapes)
        apply_options = {"rngs": rngs, "method": method, "mutable": nn.DenyList("params")}
        return converted.apply(variables, *call.args, **apply_options, **call.kwargs)

    # `init` lists the layers. It also draws the weights, so the draws are read from `apply`.
    with enable_interceptor(record_layer):
        shapes = jax.eval_shape(init)
    add_draws(report, trace_and_discover_streams(apply, {"dropout": True}))
    return report
