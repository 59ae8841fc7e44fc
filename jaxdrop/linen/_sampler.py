"""Makes a linen model into a function for Monte Carlo dropout."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax import Array

from jaxdrop._flax.sampler_checks import (
    RUNNING_AVERAGE_FLAG,
    check_trace,
)
from jaxdrop._flax.sampling import (
    check_no_key,
    force_running_average,
    make_sample_function,
    to_name_tuple,
)
from jaxdrop._flax.tracing import Call, Trace, format_path
from jaxdrop.linen._convert import check_module
from jaxdrop.linen._intercept import enable_interceptor, override_attributes
from jaxdrop.linen._scheduled_rates import guard_against_zero_schedules
from jaxdrop.linen._step import STEP_COLLECTION
from jaxdrop.linen._tracing import (
    Streams,
    make_stream_keys,
    split_apply_arguments,
    trace_and_discover_streams,
    trace_with_streams,
)

_NNX_STREAMS = ("RngKey", "RngCount")  # `nnx.bridge` seeds these anew from the streams of `apply`.
# The collections that hold no statistics, and so need no check for updates.
_UNCHECKED_COLLECTIONS = ("params", "cache", "intermediates", STEP_COLLECTION, *_NNX_STREAMS)


def sampler(
    module: nn.Module,
    variables: Mapping[str, Any],
    *args: Any,
    shared_mask: bool = False,
    batched: Sequence[str] = (),
    frozen: Collection[str] = (),
    rngs: Collection[str] | None = None,
    **kwargs: Any,
) -> Callable[[Array], Any]:
    """Returns `key -> output` of a model in training with batch norm frozen, for `jaxdrop.mc`.

    Args:
        module: Any linen module. Its dropout may be Flax's, jaxdrop's or written by hand.
        variables: As for `module.apply`.
        *args, **kwargs: The arguments with which the model trains, such as `x, train=True`.
            Each sample gets new keys in place of those among them.
        shared_mask: True to use one mask for the whole batch, so that each sample is one
            sub-network. The batch is axis 0 of the arrays in `args`.
        batched: The keyword arguments that also have a batch axis, for `shared_mask`.
        frozen: The paths of the submodules that are in evaluation in training too, and of the
            variables whose updates do not affect the output.
        rngs: The names of the streams that training passes. By default they are found by tracing.

    Raises:
        ValueError: If a layer is in evaluation, nothing is drawn, or the call updates state.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> sample = jaxdrop.linen.sampler(nn.Dropout(0.5), {}, jnp.ones(100), deterministic=False)
    >>> jnp.unique(sample(jax.random.key(0))).tolist()
    [0.0, 2.0]
    """
    check_module("sampler", module)
    frozen = to_name_tuple(frozen)
    _check_keys(variables, frozen)
    method, call, options = split_apply_arguments(module, args, kwargs)
    collections = [name for name in variables if name not in _UNCHECKED_COLLECTIONS]
    state = _get_arrays(variables, collections)

    def apply(variables: Any, call: Call, rngs: dict[str, Array], **overrides: Any) -> Any:
        with enable_interceptor(freeze_norms):
            apply_options = {**options, "rngs": rngs, **overrides}
            return module.apply(variables, *call.args, **apply_options, **call.kwargs)

    def compute_new_state(rngs: dict[str, Array], values: list[Array]) -> list[Array]:
        inputs = dict(zip(state, values, strict=True))
        traced = jax.tree.map_with_path(lambda path, x: inputs.get(path, x), dict(variables))
        mutable = nn.DenyList("params") if options.get("mutable") else collections
        outputs = _get_arrays(apply(traced, call, rngs, mutable=mutable)[1], collections)
        return [outputs.get(path, value) for path, value in inputs.items()]

    streams: Streams = (
        {"dropout": True} if rngs is None else dict.fromkeys(to_name_tuple(rngs), True)
    )

    def trace_model() -> Trace:
        trace_apply = trace_and_discover_streams if rngs is None else trace_with_streams
        return trace_apply(compute_new_state, streams, list(state.values()))

    check_trace(trace_model(), [_format_variable_path(path) for path in state], frozen)
    if not all(streams.values()):
        raise ValueError(
            f"sampler: the model calls has_rng on some of the streams {list(streams)}. "
            f"Name those that training passes, as in rngs={list(streams)}."
        )

    def run(key: Array, call: Call) -> Any:
        return apply(variables, call, make_stream_keys(streams, key))

    sample = make_sample_function(run, method, call, shared_mask, batched)
    return guard_against_zero_schedules(sample, variables, trace_model)


def _get_arrays(variables: Mapping[str, Any], collections: Collection[str]) -> dict[Any, Any]:
    """Returns the arrays in some collections, by their key path."""
    selected = {name: tree for name, tree in variables.items() if name in collections}
    leaves = jax.tree.leaves_with_path(selected)
    return {path: x for path, x in leaves if isinstance(x, Array | np.ndarray)}


def _format_variable_path(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path[1:], simple=True, separator="/")


def _check_keys(variables: Mapping[str, Any], frozen: Collection[str]) -> None:
    for (collection, *path), value in flatten_dict(dict(variables)).items():
        if collection not in _NNX_STREAMS:
            check_no_key(format_path(tuple(path)), value, frozen, "Take keys from make_rng")


def freeze_norms(next_call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """The interceptor that makes each layer with statistics use them, without updating them."""
    layer = context.module
    if context.method_name == "setup" or layer.scope is None:
        return next_call(*args, **kwargs)
    if isinstance(layer, nn.SpectralNorm) and "update_stats" in kwargs:
        return next_call(*args, **kwargs | {"update_stats": False})
    state = (tree for name, tree in layer.variables.items() if name not in _UNCHECKED_COLLECTIONS)
    has_statistics = any(not isinstance(x, Mapping) for tree in state for x in tree.values())
    if not (has_statistics or isinstance(layer, nn.BatchNorm)):
        return next_call(*args, **kwargs)
    call = force_running_average(layer, context.orig_method, Call(args, kwargs))
    with override_attributes(
        layer,
        **({} if vars(layer).get(RUNNING_AVERAGE_FLAG) is None else {RUNNING_AVERAGE_FLAG: True}),
    ):
        return next_call(*call.args, **call.kwargs)
