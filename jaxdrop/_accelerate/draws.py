"""Finds where a traced program draws random numbers."""

import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxdrop._accelerate.program import equations, nested

# The primitives that turn a key or a seed into random numbers. The last is Pallas's.
_GENERATORS = frozenset(
    {
        "random_bits",
        "random_gamma",
        "threefry2x32",
        "rng_bit_generator",
        "rng_uniform",
        "prng_random_bits",
    }
)


def _folders(*packages: str) -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, packages))
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec.origin)


_JAX, _JAXDROP = _folders("jax"), _folders("jaxdrop")
_LIBRARIES = _folders("jax", "jaxdrop", "flax")

Chain = tuple[JaxprEqn, ...]  # An equation, and then those that it is nested in.


class Draw(NamedTuple):
    """One call of a generator."""

    place: str  # The file and line of the nearest caller outside JAX, Flax and jaxdrop.
    what: str  # Such as "bernoulli in dot_product_attention_weights".
    is_ours: bool


def draws(program: Jaxpr, outer: Chain = ()) -> Iterator[Draw]:
    """Yields each draw in a program, once for each place in it, however often a loop runs."""
    for equation in program.eqns:
        yield from draws_of((equation, *outer))


def draws_of(chain: Chain) -> Iterator[Draw]:
    """Yields each draw that one equation makes."""
    # JAX traces its own functions once, so their insides remember the first caller.
    if is_generator(chain[0]) or is_sampler_call(chain[0]):
        yield described(chain)
    else:
        for inner in nested(chain[0]):
            yield from draws(inner, chain)


def is_generator(equation: JaxprEqn) -> bool:
    """Returns whether an equation itself makes random numbers."""
    # cuDNN's attention draws inside its kernel.
    return equation.primitive.name in _GENERATORS or bool(equation.params.get("dropout_rate"))


def is_sampler_call(equation: JaxprEqn) -> bool:
    """Returns whether an equation is a call of a function of `jax.random` that draws."""
    if equation.primitive.name != "jit":
        return False
    (inner,) = nested(equation)
    is_random = _is_sampler(inner.debug_info.func_filename or "")
    return is_random and any(map(is_generator, equations(inner)))


def is_from_jax(file: str | None) -> bool:
    """Returns whether a source file is one of JAX's own."""
    return file is not None and file.startswith(_JAX)


def _is_sampler(file: str) -> bool:
    return file.startswith(_JAX) and "random" in file.removeprefix(_JAX[0])


def described(chain: Chain) -> Draw:
    """Reads an equation's traceback, and those of the equations around it, from the inside out."""
    tracebacks = filter(None, (equation.source_info.traceback for equation in chain))
    what, caller, place = chain[0].primitive.name, None, "an unknown place"
    for frame in (frame for traceback in tracebacks for frame in traceback.frames):
        if caller is None and frame.file_name.startswith(_JAX):
            what = frame.function_name if _is_sampler(frame.file_name) else what
        elif caller is None:
            caller = frame
        if not frame.file_name.startswith(_LIBRARIES):
            place = f"{frame.file_name}:{frame.line_num}"
            break
    if caller is None:
        return Draw(place, what, False)
    function = caller.function_name.rpartition("<locals>.")[2]
    return Draw(place, f"{what} in {function}", caller.file_name.startswith(_JAXDROP))
