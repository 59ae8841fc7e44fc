"""The public functions."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxdrop._accelerate.plan import Plan, plan_for
from jaxdrop._accelerate.report import AccelerationReport, report_on
from jaxdrop._accelerate.survey import Survey
from jaxdrop._accelerate.trees import Rebuild, take_arrays, without_numpy
from jaxdrop._core.arguments import describe_value

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def accelerate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns `fn` with its dropout and attention done by jaxdrop, whatever it is written in.

    It traces `fn` and reads the equations. Each `jax.random.bernoulli` mask then comes from
    jaxdrop's generator, and the backward pass draws it again instead of storing it. Each product,
    softmax, optional dropout and product becomes `jaxdrop.attention`. What it cannot prove to be
    one of these is left as it is, and `acceleration_report` says why.

    The results have the same distribution as `fn`'s, from other random numbers. Where nothing is
    dropped, values and gradients are `fn`'s up to rounding. Put `jax.grad` and `jax.jit` outside.

    Args:
        fn: A pure function that `jax.jit` could trace, given that all its arguments but the arrays
            are static. For one that changes nnx state, use `jaxdrop.nnx.accelerate`.

    Returns:
        A function with the same arguments and results, which may be any Python values.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> def attend(key, x):
    ...     weights = jax.nn.softmax(x @ x.T)
    ...     keep = jax.random.bernoulli(key, 0.9, weights.shape)
    ...     return jnp.where(keep, weights / 0.9, 0) @ x
    >>> output = jax.jit(jaxdrop.accelerate(attend))(jax.random.key(0), jnp.ones((256, 16)))
    >>> output.shape, round(float(output.mean()), 1)
    ((256, 16), 1.0)
    """
    check_function("accelerate", fn)

    def accelerated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        plan, rebuild = _planned(fn, args, kwargs)
        return rebuild(x if isinstance(x, jax.Array) else jnp.asarray(x) for x in plan.run())

    return standing_for(fn, fn, accelerated)


def acceleration_report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> AccelerationReport:
    """Returns what `accelerate` replaces in this call of `fn`, and what it leaves and why.

    It traces the call without computing anything, so pass the arguments with which `fn` trains.

    Args:
        fn: The function, or what `accelerate` or `jaxdrop.nnx.accelerate` made of it.
        *args, **kwargs: Its arguments.

    Returns:
        A report whose dictionaries `replaced` and `left` go from a file and line to what is there.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> def layer(key, x):
    ...     x = jax.nn.softmax(x @ x.T) @ x
    ...     return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)
    >>> report = jaxdrop.acceleration_report(layer, jax.random.key(0), jnp.ones((256, 16)))
    >>> list(report.replaced.values()), report.left
    (['attention', 'mask'], {})
    """
    check_function("acceleration_report", fn)
    # Decorators copy attributes, so the function that this one was set on is named too.
    owner, pure = getattr(fn, "_jaxdrop_accelerates", (None, None))
    run: Any = pure if owner is fn else fn
    return report_on(_planned(run, args, kwargs)[0])


def check_function(name: str, fn: Any) -> None:
    """Raises unless `fn` can be called."""
    if not callable(fn):
        raise TypeError(
            f"{name}: fn must be a function, got {describe_value(fn)}. "
            "Pass the function that runs the model, such as its loss or its apply method."
        )


def standing_for(fn: Any, pure: Callable[..., Any], accelerated: Any) -> Any:
    """Gives a function the name and signature of `fn`, and says what to trace for its report."""
    functools.update_wrapper(accelerated, fn, updated=())
    accelerated._jaxdrop_accelerates = accelerated, pure
    return accelerated


def _planned(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Plan, Rebuild]:
    """Traces a call. Its arguments are closed over, so that all but the arrays stay static."""
    builders: list[Rebuild] = []
    (args, kwargs), given = without_numpy(args, kwargs)

    def arrays() -> list[Any]:
        tracers, rebuild = take_arrays(fn(*args, **kwargs))
        builders.append(rebuild)
        return tracers

    try:
        program = jax.make_jaxpr(arrays)()
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # Flax's, which this layer cannot import.
            error.add_note(
                "accelerate: fn changes nnx state. Use jaxdrop.nnx.accelerate(fn), pass it the "
                "modules as arguments, and give that function to acceleration_report."
            )
        raise
    # The plan ignores what the arguments hold, so that it is the one that `jax.jit` would get.
    survey = Survey(program, arguments=given)
    return plan_for(survey), builders[0]
