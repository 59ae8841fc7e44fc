"""Walks a jaxpr and the programs nested in it."""

from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr


def nested(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """Yields the programs that an equation holds: a loop's body, the branches, a kernel."""
    for parameter in equation.params.values():
        for value in parameter if isinstance(parameter, tuple | list) else (parameter,):
            if isinstance(value, Jaxpr):
                yield value
            elif isinstance(value, ClosedJaxpr):
                yield value.jaxpr


def equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields every equation, at any depth."""
    for equation in program.eqns:
        yield equation
        for inner in nested(equation):
            yield from equations(inner)


def needed_for(program: Jaxpr, outputs: range) -> Jaxpr:
    """Returns the part of a program that computes the outputs at these positions."""
    is_wanted = [i in outputs for i in range(len(program.outvars))]
    return dce_jaxpr(program, is_wanted, instantiate=True)[0]
