"""The execution modes in which a function or a module is benchmarked."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.timing import make_jitted_call

STEP = 5

Call = Callable[[Array, Any], Any]  # (key, (parameters, x)) -> output


class Program(NamedTuple):
    """A pure `call(key, parameters, x, step)`, and its parameters."""

    call: Callable[[Array, Any, Array, Array], Any]
    parameters: Any = ()
    # For a module that holds its own RNG stream: `(x, step) -> output` by execution mode.
    stateful_calls: dict[str, Callable[[Array, Array], Any]] | None = None


def _get_first_leaf(output: Any) -> Array:
    return jax.tree.leaves(output)[0]


def _wrap_in_grad(call: Call) -> Call:
    return lambda key, inputs: jax.grad(lambda inputs: jnp.sum(call(key, inputs) ** 2))(inputs)


def _wrap_in_scan(call: Call) -> Call:
    return lambda key, x: lax.map(
        lambda key: _get_first_leaf(call(key, x)).sum(), jax.random.split(key, 4)
    )


def _wrap_in_vmap(call: Call) -> Call:
    return lambda key, x: jax.vmap(call, (0, None))(jax.random.split(key, 4), x)


EXECUTION_MODES: dict[str, Callable[[Call], Call]] = {
    "eager": lambda call: call,
    "jit": lambda call: call,
    "grad": _wrap_in_grad,
    "vmap": _wrap_in_vmap,
    "scan": lambda call: _wrap_in_grad(_wrap_in_scan(call)),
    "checkpoint": lambda call: _wrap_in_grad(jax.checkpoint(call)),
    "sharded": _wrap_in_grad,
}
# For results that have no gradient, such as a mask.
FORWARD_EXECUTION_MODES = {
    execution_mode: EXECUTION_MODES[execution_mode] for execution_mode in ("eager", "jit", "vmap")
}
FORWARD_EXECUTION_MODES |= {"scan": _wrap_in_scan, "sharded": EXECUTION_MODES["jit"]}


def make_benchmark_call(
    program: Program, execution_mode: str, transform: Callable[[Call], Call], key: Array, x: Array
) -> Callable[[], Any]:
    step = jnp.int32(STEP)
    if program.stateful_calls and execution_mode in program.stateful_calls:
        return functools.partial(program.stateful_calls[execution_mode], x, step)

    def call(key: Array, parameters: Any, x: Array, step: Array) -> Any:
        return transform(lambda key, inputs: program.call(key, *inputs, step))(key, (parameters, x))

    if execution_mode == "sharded":
        mesh = jax.make_mesh(
            (math.gcd(4, jax.device_count()),), ("batch",), (jax.sharding.AxisType.Auto,)
        )
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    return (functools.partial if execution_mode == "eager" else make_jitted_call)(
        call, key, program.parameters, x, step
    )
