"""Finds the current rates of a linen model's scheduled layers, for `sampler`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax import Array
from jax.core import Tracer

from jaxdrop._core.schedule import Schedule, is_schedule
from jaxdrop._flax.sampler_checks import evaluate_schedule, guard_against_zero_rates
from jaxdrop._flax.tracing import RATE_ATTRIBUTES, Trace, format_path
from jaxdrop.linen._intercept import enable_interceptor, override_attributes
from jaxdrop.linen._step import STEP_COLLECTION


def guard_against_zero_schedules(
    sample: Callable[[Array], Any], variables: Mapping[str, Any], trace_model: Callable[[], Trace]
) -> Callable[[Array], Any]:
    """Applies `guard_against_zero_rates` to the schedules whose steps are in `variables`."""
    steps = flatten_dict(dict(variables.get(STEP_COLLECTION, {})))
    if not steps:
        return sample
    schedules: dict[tuple[str, ...], dict[str, Schedule]] = {}

    def record_schedules(next_call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if layer.scope is not None and (*layer.path, "step") in steps:
            schedules[layer.path] = _get_schedules(layer)
        return next_call(*args, **kwargs)

    def disable_schedules(next_call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        attributes = () if layer.scope is None else schedules.get(layer.path, ())
        with override_attributes(layer, **dict.fromkeys(attributes, 0.0)):
            return next_call(*args, **kwargs)

    with enable_interceptor(record_schedules):
        layers = trace_model().layers
    excluded = (*layers.overridden, *layers.evaluating)
    schedules = {
        path: each for path, each in schedules.items() if format_path(path) not in excluded
    }
    rates = [
        evaluate_schedule(schedule, steps[*path, "step"])
        for path in schedules
        for schedule in schedules[path].values()
    ]
    return guard_against_zero_rates(
        sample, rates, enable_interceptor(disable_schedules)(trace_model)
    )


def _get_schedules(layer: nn.Module) -> dict[str, Schedule]:
    """Returns a layer's schedules by attribute, except those that only this trace can evaluate."""
    step = layer.get_variable(STEP_COLLECTION, "step")

    def captures_tracer(schedule: Schedule) -> bool:
        constants = jax.make_jaxpr(lambda step: schedule(step))(step).consts
        return any(isinstance(constant, Tracer) for constant in constants)

    rates = {name: vars(layer).get(name) for name in RATE_ATTRIBUTES}
    return {
        name: rate
        for name, rate in rates.items()
        if is_schedule(rate) and not captures_tracer(rate)
    }
