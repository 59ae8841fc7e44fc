"""Traces a linen model as it runs in training."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from flax import linen as nn
from jax import Array

from jaxdrop._flax.sampling import split_keys
from jaxdrop._flax.tracing import Call, LayerLog, Trace, format_path, trace_arrays
from jaxdrop.linen._intercept import Interceptor, enable_interceptor, override_attributes

# Streams by name, each with whether the model needs it. Otherwise it calls `has_rng` first.
Streams = dict[str, bool]
# Takes `rngs` and the trace's inputs, runs the model, and returns the trace's outputs.
Apply = Callable[..., Any]


def split_apply_arguments(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], Call, dict[str, Any]]:
    """Splits the arguments of `apply` into the bound method, its call and `apply`'s options."""
    option_names = ("method", "mutable", "capture_intermediates")
    options = {name: value for name, value in kwargs.items() if name in option_names}
    method = options.get("method") or "__call__"
    if isinstance(method, str):
        method = getattr(type(module), method)
    bound = functools.partial(getattr(method, "__func__", method), module)
    return (
        bound,
        Call(args, {name: kwargs[name] for name in kwargs if name not in option_names}),
        options,
    )


def make_stream_keys(streams: Iterable[str], key: Array) -> dict[str, Array]:
    """Returns the `rngs` for `apply`."""
    names = sorted(streams)
    return dict(zip(names, split_keys(key, len(names)), strict=True))


def make_recording_interceptor(layers: LayerLog) -> Interceptor:
    """Returns an interceptor that records each call of a module in `layers`."""

    def record_call(next_call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "setup" and context.module.scope is not None:
            arguments = Call(args, kwargs).bind(context.orig_method)
            layers.record(format_path(context.module.path), context.module, arguments)
        return next_call(*args, **kwargs)

    return record_call


def trace_with_streams(apply: Apply, streams: Iterable[str], *inputs: Any) -> Trace:
    """Traces `apply(rngs, *inputs)` with a key for each of these streams."""
    layers = LayerLog()

    def run(*inputs: Any) -> Any:
        return apply(make_stream_keys(streams, jax.random.key(0)), *inputs)

    with enable_interceptor(make_recording_interceptor(layers)):
        return trace_arrays(run, layers, *inputs)


def trace_and_discover_streams(apply: Apply, streams: Streams, *inputs: Any) -> Trace:
    """Traces `apply(rngs, *inputs)`, and adds each stream that the model looks for to `streams`.

    A missing stream would fall back on "params", which a scan seldom splits.
    """

    def make_rng(layer: nn.Module, name: str = "params") -> Array:
        source = name if name not in streams or type(layer).has_rng(layer, name) else "params"
        if source not in streams:
            streams[source] = True
            raise _NewStreamError
        return type(layer).make_rng(layer, name)

    def has_rng(layer: nn.Module, name: str) -> bool:
        if name not in (*streams, "params"):  # Models test "params" to tell `init` from `apply`.
            streams[name] = False
            raise _NewStreamError
        return type(layer).has_rng(layer, name)

    def track_streams(next_call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        tracking_methods = {
            f.__name__: functools.partial(f, context.module) for f in (make_rng, has_rng)
        }
        with override_attributes(context.module, **tracking_methods):
            return next_call(*args, **kwargs)

    while True:
        with contextlib.suppress(_NewStreamError), enable_interceptor(track_streams):
            return trace_with_streams(apply, streams, *inputs)


class _NewStreamError(Exception):
    """Ends a trace that must start again with one more stream."""
