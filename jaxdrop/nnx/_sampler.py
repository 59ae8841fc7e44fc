"""Makes an nnx model into a function for Monte Carlo dropout."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from flax import errors, nnx
from jax import Array

from jaxdrop._core.schedule import is_schedule
from jaxdrop._flax.sampler_checks import (
    check_modes,
    check_trace,
    evaluate_schedule,
    guard_against_zero_rates,
)
from jaxdrop._flax.sampling import (
    check_no_key,
    make_rekey_function,
    make_sample_function,
    to_name_tuple,
)
from jaxdrop._flax.tracing import (
    RATE_ATTRIBUTES,
    Call,
    LayerLog,
    Trace,
    format_path,
    get_deterministic,
    is_under_any_path,
    trace_arrays,
)
from jaxdrop.linen._intercept import enable_interceptor
from jaxdrop.linen._sampler import freeze_norms
from jaxdrop.nnx._convert import check_model
from jaxdrop.nnx._graph import Path, check_no_stored_method, get_leaves, list_nodes
from jaxdrop.nnx._step import RateHolder
from jaxdrop.nnx._training import copy_for_training, may_be_statistic, record_layer_calls


def sampler(
    model: nnx.Module,
    *args: Any,
    shared_mask: bool = False,
    batched: Sequence[str] = (),
    frozen: Collection[str] = (),
    **kwargs: Any,
) -> Callable[[Array], Any]:
    """Returns `key -> output` of a model in training with batch norm frozen, for `jaxdrop.mc`.

    Each sample runs on a copy after `train()`, so `model` is not modified.

    Args:
        model: Any nnx module. Its dropout may be Flax's, jaxdrop's or written by hand.
        *args, **kwargs: The arguments with which the model trains. Each sample gets new keys in
            place of those among them, and of those in the model's streams.
        shared_mask: True to use one mask for the whole batch, so that each sample is one
            sub-network. The batch is axis 0 of the arrays in `args`.
        batched: The keyword arguments that also have a batch axis, for `shared_mask`.
        frozen: The paths of the submodules that keep their current mode, and of the variables
            whose updates do not affect the output.

    Raises:
        ValueError: If only some dropout layers are in evaluation, nothing is drawn, the call
            updates state, or a path in `frozen` does not exist.
        TypeError: If the model stores a bound method of one of its modules.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> sample = jaxdrop.nnx.sampler(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.ones(100))
    >>> jnp.unique(sample(jax.random.key(0))).tolist()
    [0.0, 2.0]
    """
    check_model("sampler", model)
    if not callable(model):
        raise TypeError(
            f"sampler: model is a {type(model).__name__}, which has no __call__. "
            "Wrap it in a module whose __call__ runs the method that you want."
        )
    frozen, call = to_name_tuple(frozen), Call(args, kwargs)
    check_no_stored_method("sampler", model)
    _check_keys(model, frozen)
    _check_uniform_mode(model, frozen)
    state = _get_state(model)

    def forward(copy: Any, call: Call) -> Any:
        with enable_interceptor(freeze_norms):  # For linen modules under `nnx.bridge`.
            return copy(*call.args, **call.kwargs)

    def trace_model(disabled_rates: Collection[Path] = ()) -> Trace:
        def compute_new_state(values: list[Array]) -> list[Array]:
            copy, copied_call = copy_for_training(model, call, frozen)
            inputs = dict(zip(state, values, strict=True))
            if inputs:
                nnx.update(copy, nnx.from_flat_state(inputs))
            for path, node in list_nodes(copy):
                for name in RATE_ATTRIBUTES:
                    if (*path, name) in disabled_rates:
                        setattr(node, name, nnx.static(0.0))  # A scan would slice it as data.
            forward(copy, copied_call)
            outputs = _get_state(copy)
            return [outputs.get(path, value) for path, value in inputs.items()]

        with record_layer_calls() as layers:
            return trace_arrays(compute_new_state, layers, list(state.values()))

    def run(key: Array, call: Call) -> Any:
        copy, call = copy_for_training(model, call, frozen)
        rekey = make_rekey_function(key)
        for _, node in list_nodes((copy, call.args, call.kwargs)):
            if isinstance(node, nnx.RngKey):
                node.set_value(rekey(node[...]))
        return forward(copy, call)

    try:
        trace = trace_model()
    except errors.TraceContextError as error:
        error.add_note(
            "sampler runs a copy of the model, but a stored function that closes over a module "
            "still calls the original. Store the module itself, or make the function a method."
        )
        raise
    _check_frozen_paths(model, call, trace.layers, frozen)
    check_trace(trace, list(map(format_path, state)), frozen)
    rates = _get_dynamic_rates(model, trace.layers)
    sample = make_sample_function(run, model, call, shared_mask, batched)
    return guard_against_zero_rates(sample, list(rates.values()), lambda: trace_model(rates))


def _check_uniform_mode(model: nnx.Module, frozen: Collection[str]) -> None:
    """Raises if only some dropout layers are in evaluation, since `train()` would enable them."""
    flags = {
        format_path(path): get_deterministic(node, {})
        for path, node in list_nodes(model)
        if isinstance(node, nnx.Module) and not is_under_any_path(format_path(path), frozen)
    }
    if any(flag is False for flag in flags.values()):
        evaluating = {path: "deterministic=True" for path, flag in flags.items() if flag is True}
        check_modes(evaluating, frozen, "Other layers are in training: call model.train() first")


def _check_frozen_paths(
    model: nnx.Module, call: Call, layers: LayerLog, frozen: Collection[str]
) -> None:
    """Raises for a path that matches nothing, since `train()` would enable the intended layers."""
    nodes = nnx.iter_graph((model, call.args, dict(call.kwargs)))
    paths = [*(format_path(path[1:]) for path, _ in nodes), *layers.evaluating]
    for frozen_path in frozen:
        if not any(is_under_any_path(path, [frozen_path]) for path in paths):
            raise ValueError(
                f"sampler: frozen has {frozen_path!r}, which matches no submodule or variable. "
                "Join attribute names with '/', as in frozen=['encoder/layers/0']. For a shared "
                "module, pass the path that nnx.iter_graph(model) gives."
            )


def _get_state(model: nnx.Module) -> dict[Path, Any]:
    """Returns the arrays that a sample must not update, by path."""
    leaves = get_leaves(model).items()
    values = {path: x.get_value() if may_be_statistic(x) else x for path, x in leaves}
    return {path: x for path, x in values.items() if isinstance(x, Array | np.ndarray)}


def _get_dynamic_rates(model: nnx.Module, layers: LayerLog) -> dict[Path, Any]:
    """Returns the current value of each rate in training that is a schedule or is state."""
    rates = {}
    for path, layer in list_nodes(model):
        is_skipped = format_path(path) in (*layers.overridden, *layers.evaluating)
        for name in RATE_ATTRIBUTES if isinstance(layer, RateHolder) and not is_skipped else ():
            rate: Any = vars(layer).get(name)
            if is_schedule(rate):
                rates[*path, name] = evaluate_schedule(rate, layer.step.get_value())
            elif isinstance(rate, nnx.Variable) and may_be_statistic(rate):
                rates[*path, name] = rate.get_value()
            elif isinstance(rate, Array | np.ndarray):
                rates[*path, name] = rate
    return rates


def _check_keys(model: nnx.Module, frozen: Collection[str]) -> None:
    for path, node in nnx.iter_graph(model):
        if not isinstance(node, nnx.RngState):
            value = node.get_value() if isinstance(node, nnx.Variable) else node
            check_no_key(format_path(path), value, frozen, "Hold it in an nnx.Rngs")
