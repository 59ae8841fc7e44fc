"""Runs a copy of an nnx model as it runs in training."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from flax import nnx

from jaxdrop._flax.sampler_checks import RUNNING_AVERAGE_FLAG
from jaxdrop._flax.sampling import force_running_average
from jaxdrop._flax.tracing import Call, LayerLog, format_path, is_under_any_path
from jaxdrop.linen._intercept import enable_interceptor
from jaxdrop.linen._tracing import make_recording_interceptor
from jaxdrop.nnx._graph import list_nodes
from jaxdrop.nnx._layer import Stochastic
from jaxdrop.nnx._step import DropoutStep

# The log of the trace in progress.
_layer_log: contextvars.ContextVar[LayerLog] = contextvars.ContextVar("layer_log")


def copy_for_training(
    model: nnx.Module, call: Call, frozen: Collection[str] = ()
) -> tuple[Any, Call]:
    """Returns copies of a model and its arguments, after `train()` and with the norms frozen."""
    copy, args, kwargs = copies = nnx.clone((model, call.args, dict(call.kwargs)))
    modules = [
        (format_path(path[1:]), node)
        for path, node in list_nodes(copies)
        if isinstance(node, nnx.Module)
    ]
    frozen_attributes = [
        (module, dict(vars(module))) for path, module in modules if is_under_any_path(path, frozen)
    ]
    # A model that overrides `train` but not `eval` may use the name for its training loop.
    (nnx.Module if type(copy).eval is nnx.Module.eval else type(copy)).train(copy)
    for module, attributes in frozen_attributes:  # An overridden `train` may set any attribute.
        vars(module).update(attributes)
    for path, module in modules:
        if _has_statistics(module):
            if RUNNING_AVERAGE_FLAG in vars(module):
                setattr(module, RUNNING_AVERAGE_FLAG, True)
            if callable(module):
                object.__setattr__(module, "__class__", _make_frozen_class(type(module)))
        if isinstance(module, nnx.Dropout | nnx.MultiHeadAttention | Stochastic):
            object.__setattr__(module, "__class__", _make_recording_class(type(module)))
            module._jaxdrop_path = path  # pyright: ignore[reportAttributeAccessIssue]
    return copy, Call(args, kwargs)


@contextlib.contextmanager
def record_layer_calls() -> Iterator[LayerLog]:
    """Yields the log of the layers that copies from `copy_for_training` call inside the block."""
    layers = LayerLog()
    token = _layer_log.set(layers)
    try:
        with enable_interceptor(
            make_recording_interceptor(layers)
        ):  # For linen modules under `nnx.bridge`.
            yield layers
    finally:
        _layer_log.reset(token)


def may_be_statistic(node: Any) -> bool:
    """Returns whether a node is a variable in which a norm may keep its running statistics."""
    others = (nnx.Param, nnx.RngState, nnx.Cache, nnx.Intermediate, DropoutStep)
    return isinstance(node, nnx.Variable) and not isinstance(node, others)


def _has_statistics(module: nnx.Module) -> bool:
    """Returns whether a module holds statistics directly. A parent's flag may also set dropout."""

    def is_leaf(value: Any) -> bool:
        is_container = isinstance(value, nnx.List | nnx.Dict)
        return isinstance(value, nnx.Module | nnx.Variable) and not is_container

    return any(map(may_be_statistic, jax.tree.leaves(list(vars(module).values()), is_leaf)))


def _make_intercepting_subclass(
    cls: Any, transform_call: Callable[[Any, Callable[..., Any], Call], Call]
) -> type:
    """Returns a subclass of the same name, whose arguments first go through `transform_call`."""

    @functools.wraps(cls.__call__)
    def wrapper(layer: Any, *args: Any, **kwargs: Any) -> Any:
        method = functools.partial(cls.__call__, layer)
        call = transform_call(layer, method, Call(args, kwargs))
        return method(*call.args, **call.kwargs)

    return type(cls.__name__, (cls,), {"__call__": wrapper, "__module__": cls.__module__})


@functools.cache
def _make_frozen_class(cls: type) -> type:
    return _make_intercepting_subclass(cls, force_running_average)


@functools.cache
def _make_recording_class(cls: type) -> type:
    def record_call(layer: Any, method: Callable[..., Any], call: Call) -> Call:
        if (layers := _layer_log.get(None)) is not None:
            layers.record(layer._jaxdrop_path, layer, call.bind(method))
        return call

    return _make_intercepting_subclass(cls, record_call)
