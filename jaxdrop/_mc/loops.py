"""Loops over chunks of samples, eagerly or compiled, whichever is estimated to be faster."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxdrop._core.axes import make_zeros_from_aval
from jaxdrop._mc.moments import Moments, accumulate_moments, finalize_moments, initialize_moments

_Sampler = Callable[[Array, Any], Any]  # (key, index of the first sample) -> a chunk of samples

_MAX_UNTRACED_CHUNKS = 8  # Outside `jit`, up to this many run without tracing the model.
# Estimated times in seconds: to compile a loop and each of its equations, and in eager execution,
# to dispatch an equation and to write each output element.
_LOOP_COMPILE_TIME, _EQUATION_COMPILE_TIME = 0.2, 1e-2
_DISPATCH_TIME, _ELEMENT_WRITE_TIME = 5e-5, 5e-10


def compute_moments(
    key: Array, sample: Callable[[Array], Any], count: int, chunk_size: int, on_progress: Any
) -> tuple[Any, Any]:
    """Returns the mean and variance of `count` samples, and calls `on_progress` for each chunk."""
    chunk_count = -(-count // chunk_size)
    size = -(-count // chunk_count)

    def draw(key: Array, start: Any) -> Any:
        return jax.vmap(sample)(_derive_keys(size, key, start))

    is_eager = not isinstance(key, Tracer)
    if is_eager and chunk_count <= _MAX_UNTRACED_CHUNKS:
        treedef, state = _run_eager_loop(draw, key, count, size, on_progress)
    else:
        traced, shapes = jax.make_jaxpr(draw, return_shape=True)(key, np.int32(0))
        treedef, jaxpr = jax.tree.structure(shapes), traced.jaxpr
        if is_eager and not _is_worth_compiling(jaxpr, chunk_count):
            replay = functools.partial(eval_jaxpr, jaxpr, traced.consts)
            _, state = _run_eager_loop(replay, key, count, size, on_progress)
        else:  # The model's closed-over arrays are passed as arguments, not as constants.
            loop = functools.partial(_run_staged_loop, jaxpr, count, size, on_progress)
            state = jax.jit(loop)(traced.consts, key)
    mean, variance = finalize_moments(count, state)
    return treedef.unflatten(mean), treedef.unflatten(variance)


def _is_worth_compiling(jaxpr: Jaxpr, chunk_count: int) -> bool:
    """Returns whether compiling beats eager execution. Each call compiles: the model may change."""
    equations = list(_iterate_eager_equations(jaxpr))
    if any(x.primitive.name == "shard_map" for x in equations):
        return True  # Outside `jit`, it would be compiled for each chunk.
    if any(any(x.params.get("donated_invars", ())) for x in equations):
        return True  # The first chunk would delete the caller's array.
    output_size = sum(getattr(result.aval, "size", 0) for x in equations for result in x.outvars)
    equation_count = len(equations)
    eager_time = chunk_count * (equation_count * _DISPATCH_TIME + output_size * _ELEMENT_WRITE_TIME)
    return eager_time > _LOOP_COMPILE_TIME + equation_count * _EQUATION_COMPILE_TIME


def _iterate_eager_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations of `jaxpr` that are dispatched individually outside `jit`."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name not in ("jit", "scan", "while", "cond"):
            for inner in jaxprs_in_params(equation.params):
                yield from _iterate_eager_equations(inner)


def _run_eager_loop(
    draw: _Sampler, key: Array, count: int, size: int, on_progress: Any
) -> tuple[Any, Any]:
    """Returns the treedef of the result of `draw`, and the moments of all `count` samples."""
    treedef = state = None
    for start in range(0, count, size):
        samples, treedef = jax.tree.flatten(draw(key, np.int32(start)))
        state = accumulate_moments(count, np.int32(start), samples, state)
        if on_progress:
            jax.block_until_ready(state)
            on_progress(min(size, count - start))
    return treedef, state


def _run_staged_loop(
    jaxpr: Jaxpr, count: int, size: int, on_progress: Any, consts: Any, key: Array
) -> Moments:
    draw = functools.partial(eval_jaxpr, jaxpr, consts)

    def run_chunk(index: Array, state: Moments) -> Moments:
        start = jnp.asarray(index, np.int32) * size
        if on_progress:
            jax.debug.callback(lambda n: on_progress(int(n)), jnp.minimum(size, count - start))
        return accumulate_moments(count, start, draw(key, start), state)

    initial_state = initialize_moments(
        [make_zeros_from_aval(result.aval) for result in jaxpr.outvars]
    )
    return lax.fori_loop(0, -(-count // size), run_chunk, initial_state)


@functools.partial(jax.jit, static_argnums=0)
def _derive_keys(size: int, key: Array, start: Array) -> Array:
    """Returns `fold_in(key, i)` for a chunk. Under `vmap`, only some PRNGs give the same keys."""
    fold = functools.partial(jax.random.fold_in, key)
    indices = start + lax.iota(np.int32, size)
    if str(jax.random.key_impl(key)).startswith(("threefry", "philox")):
        return jax.vmap(fold)(indices)
    return lax.map(fold, indices)
