"""A jaxpr as values that know what made them and what uses them, with small calls opened up."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxdrop._accelerate.draws import Chain, is_from_jax, is_generator, is_sampler_call
from jaxdrop._accelerate.program import equations, nested

# Primitives that only say where or how a value is kept, and those that only rearrange its axes.
MARKS = frozenset({"copy", "name", "pvary", "sharding_constraint", "reshard"})
MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
ELEMENTWISE = MARKS | {
    *("add", "sub", "mul", "div", "neg", "max", "min", "convert_element_type", "stop_gradient"),
    *("select_n", "and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge"),
}
PRODUCT = "dot_general"

_MOST_OPENED = 100  # A longer function is rewritten by itself, and stays one compiled call.


class Unproven(Exception):
    """Why a part of the program must be left as it is. The message goes in the report."""


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One array of the program."""

    aval: Any
    given: Any = None  # A literal, or what the program closed over.
    is_argument: bool = False  # If so, `given` is only this call's array, and no constant.
    node: "Node | None" = None  # The innermost equation that computes it.
    maker: "Node | None" = None  # What to run for it: `node`, or the whole call around that.
    users: "list[Node]" = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.shape: tuple[int, ...] = getattr(self.aval, "shape", ())
        self.dtype: Any = getattr(self.aval, "dtype", None)
        # False for each axis along which all elements are known to be equal.
        self.varies = tuple(size != 1 for size in self.shape)

    @property
    def made_by(self) -> str:
        return self.node.name if self.node else ""

    @property
    def operands(self) -> "list[Value]":
        return self.node.inputs if self.node else []

    @property
    def is_wide_float(self) -> bool:
        """Whether a cast to its type only rounds, rather than quantises."""
        return self.is_of(jnp.floating) and self.dtype.itemsize >= 2

    def is_of(self, kind: Any) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, kind)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One equation."""

    chain: Chain
    inputs: list[Value]
    outputs: list[Value]

    def __post_init__(self) -> None:
        self.equation = self.chain[0]
        self.name: str = self.equation.primitive.name
        self.params: dict[str, Any] = self.equation.params

    def run(self, operands: Sequence[Any], **changes: Any) -> list[Any]:
        """Applies the equation as `jax.core.eval_jaxpr` does, with some parameters changed."""
        primitive, source = self.equation.primitive, self.equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        params = primitive.get_bind_params({**self.params, **changes})
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            self.equation.ctx.manager,
        ):
            results = primitive.bind(*operands, **params)
        return list(results) if primitive.multiple_results else [results]


class Graph:
    """The nodes of a jaxpr, open or closed, in an order in which they can run."""

    def __init__(self, program: Any, arguments: Iterable[Any] = ()) -> None:
        self._arguments = set(map(id, arguments))
        self.nodes: list[Node] = []
        self.inputs = [Value(var.aval) for var in getattr(program, "jaxpr", program).invars]
        self.outputs = self._add(program, self.inputs, ())

    def needed(
        self,
        outputs: Iterable[Value],
        needs: Callable[[Node], Iterable[Value]] = lambda node: node.inputs,
    ) -> tuple[list[Node], set[Value]]:
        """Returns the nodes to run for these outputs and for all effects, and the values read."""
        values = set(outputs)
        nodes = []
        for node in reversed(self.nodes):
            if _acts(node.equation) or any(x in values and x.maker is node for x in node.outputs):
                nodes.append(node)
                values.update(needs(node))
        return nodes[::-1], values

    def _add(self, program: Any, inputs: list[Value], outer: Chain) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, given in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            values[var] = Value(var.aval, given, id(given) in self._arguments)

        def read(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        # A program that is just one call stays one, so that it is compiled whole.
        may_open = bool(outer) or len(jaxpr.eqns) > 1
        for equation in jaxpr.eqns:
            chain, operands = (equation, *outer), [read(atom) for atom in equation.invars]
            body = _body_to_open(equation) if may_open else None
            results = self._opened(chain, body, operands) if body else self._node(chain, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _node(self, chain: Chain, operands: list[Value]) -> list[Value]:
        node = Node(chain, operands, [Value(var.aval) for var in chain[0].outvars])
        for value in operands:
            value.users.append(node)
        for value in node.outputs:
            value.node = value.maker = node
            value.varies = _varies(node, value)
        self.nodes.append(node)
        return node.outputs

    def _opened(self, chain: Chain, body: Any, operands: list[Value]) -> list[Value]:
        """Adds a call's insides to be read. If nothing in it can change, it still runs whole."""
        start = len(self.nodes)
        results = self._add(body, operands, chain)
        inner = self.nodes[start:]
        may_change = any(
            x.primitive.name == PRODUCT or is_generator(x) for x in equations(body.jaxpr)
        )
        if not may_change and len(results) == 1 and results[0].node in inner:
            results[0].maker = Node(chain, operands, results)
            self.nodes.append(results[0].maker)
        return results


def _acts(equation: JaxprEqn) -> bool:
    """Returns whether an equation has an effect, other than to read the name of a mapped axis."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def _body_to_open(equation: JaxprEqn) -> Any:
    """Returns the body of a short call that means no more than its body, or else None."""
    name, params = equation.primitive.name, equation.params
    if name == "jit" and not is_sampler_call(equation) and _is_plain(params):
        body, most_products = params["jaxpr"], 1
    elif name == "custom_jvp_call" and _has_true_derivative(equation):
        body, most_products = params["call_jaxpr"], 0
    else:
        return None
    inner = [] if _acts(equation) else body.jaxpr.eqns
    if not 0 < len(inner) <= _MOST_OPENED or any(map(is_generator, inner)):
        return None
    names = [each.primitive.name for each in equations(body.jaxpr)]
    loops = {"scan", "while", "cond", "conv_general_dilated"}.intersection(names)
    return None if loops or names.count(PRODUCT) > most_products else body


def _is_plain(params: dict[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(type(each).__name__ != "UnspecifiedValue" for each in shardings)
    others = (*params["in_layouts"], *params["out_layouts"], *params["donated_invars"])
    return not (is_placed or any(others) or params["compiler_options_kvs"])


def _has_true_derivative(equation: JaxprEqn) -> bool:
    """Returns whether this is JAX's own softmax or logsumexp. Another rule may be anything."""
    (body,) = nested(equation)
    rule = equation.params["jvp_jaxpr_fun"].debug_info
    is_own = is_from_jax(body.debug_info.func_filename) and is_from_jax(rule.func_filename)
    is_softmax = any(name in (rule.func_name or "") for name in ("softmax", "logsumexp"))
    return is_own and is_softmax and len(body.outvars) == 1


def _varies(node: Node, value: Value) -> tuple[bool, ...]:
    axes = range(len(value.shape))
    if node.name in ELEMENTWISE:
        return tuple(any(x.varies[axis] for x in node.inputs if x.shape) for axis in axes)
    if node.name == "broadcast_in_dim":
        own = dict(zip(node.params["broadcast_dimensions"], node.inputs[0].varies, strict=True))
        return tuple(own.get(axis, False) for axis in axes)
    if node.name == "transpose":
        return tuple(node.inputs[0].varies[axis] for axis in node.params["permutation"])
    return value.varies
