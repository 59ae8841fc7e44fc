"""Recognises a call of `jax.random.bernoulli`, and draws its mask from our generator."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray, Tracer
from jax.extend.core import Jaxpr, Var

from jaxdrop._accelerate.draws import is_sampler_call
from jaxdrop._accelerate.graph import MARKS, MOVES, Graph, Node, Unproven
from jaxdrop._core.axes import mark_varying
from jaxdrop._core.generator import Grid, derive_seed_words, generate_bits
from jaxdrop._core.noise import compute_keep_mask

# Keeps these masks independent of those that jaxdrop's own functions draw from the same key.
_STREAM = np.uint32(0x5BD1E995)


class Bernoulli(NamedTuple):
    """A call whose operands are a key, or a batch of them from `vmap`, and the chance of True."""

    program: Any
    bits: Any  # The type of its random bits, whose first axes are those of the batch of keys.
    order: tuple[int, ...]  # How `vmap` has transposed the bits.
    is_plain: bool  # Whether it has one chance for all, so that the mask is laid out as they are.


def bernoulli_at(node: Node) -> Bernoulli | None:
    """Returns None for any other node. Raises if the mask would not keep its distribution."""
    if node.params.get("name") != "_bernoulli" or not is_sampler_call(node.equation):
        return None
    program = node.params["jaxpr"]
    if len(node.inputs) != 2 or len(node.outputs) != 1 or not node.outputs[0].is_of(np.bool_):
        raise Unproven("differentiation has taken it apart")
    key, chance = node.inputs
    if chance.dtype not in (np.float32, np.float64):
        raise Unproven(f"its probability is {chance.dtype}, which JAX rounds in its own way")
    if any(map(jax.export.is_symbolic_dim, node.outputs[0].shape)):
        raise Unproven("its shape is symbolic")
    names = [each.primitive.name for each in program.jaxpr.eqns if not is_sampler_call(each)]
    if [name for name in names if name not in (*MOVES, *MARKS, "convert_element_type")] != ["lt"]:
        raise Unproven("it asks for mode='high', or is no plain comparison with a uniform draw")
    (uniform,) = filter(is_sampler_call, program.jaxpr.eqns)
    bits, order = _bits_of(uniform.params["jaxpr"].jaxpr)
    if not key.is_of(jax.dtypes.prng_key) or bits.shape[: len(key.shape)] != key.shape:
        raise Unproven("it is no plain comparison with a uniform draw")
    return Bernoulli(program, bits, order, chance.shape == () and "transpose" not in names)


def _bits_of(uniform: Jaxpr) -> tuple[Any, tuple[int, ...]]:
    """Returns the type of a uniform draw's bits, and the order of their axes in its result."""
    orders = {}
    bits: Any = None
    for equation in uniform.eqns:
        result = equation.outvars[0]
        met = [orders[x] for x in equation.invars if isinstance(x, Var) and x in orders]
        if equation.primitive.name == "random_bits":
            bits = cast(ShapedArray, result.aval)
            orders[result] = tuple(range(len(bits.shape)))
        elif met and equation.primitive.name == "transpose":
            orders[result] = tuple(met[0][axis] for axis in equation.params["permutation"])
        elif met and equation.primitive.name not in MOVES:
            orders[result] = met[0]
    if uniform.outvars[0] not in orders:
        raise Unproven("it is no plain comparison with a uniform draw")
    return bits, orders[uniform.outvars[0]]


def own_key(key: Array) -> Array:
    """Returns the key, or the batch of them, from which to draw in place of `jax.random`."""
    data = jax.random.key_data(key) ^ _STREAM
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def rate_of(chance: Any, keeps_true: bool = True) -> Any:
    """Returns the rate of dropping, given the chance of True. Like JAX, it takes NaN for 0."""
    xp: Any = jnp if isinstance(chance, Array | Tracer) else np
    chance = xp.asarray(lax.stop_gradient(chance) if xp is jnp else chance)
    chance = xp.where(chance > 0, xp.minimum(chance, 1), 0)
    return (1 - chance if keeps_true else chance).astype(np.float32)


@jax.jit
def seeds_from(key: Array) -> Array:
    """Returns the seed of each key of a batch, with the four words on the first axis."""
    seed = derive_seed_words
    for _ in key.shape:
        seed = jax.vmap(seed, out_axes=1)
    return seed(own_key(key))


@functools.partial(jax.jit, static_argnums=0)
def draw_mask(call: Bernoulli, seeds: Array, chance: Array) -> Array:
    """Runs the call with our bits for its uniform numbers, so that they broadcast as those did."""
    graph = Graph(call.program)
    arrays: dict[Any, Any] = {graph.inputs[1]: chance}
    for node in graph.nodes:
        (result,) = node.outputs
        if is_sampler_call(node.equation):
            arrays[result] = lax.transpose(_bits(seeds, call.bits), call.order)
        elif all(value in arrays for value in node.inputs):
            operands = [arrays[value] for value in node.inputs]
            if node.name == "lt":
                arrays[result] = compute_keep_mask(operands[0], rate_of(operands[1]))
            else:
                is_cast = node.name == "convert_element_type"
                arrays[result] = operands[0] if is_cast else node.run(operands)[0]
    return arrays[graph.outputs[0]]


def _bits(seeds: Array, aval: Any) -> Array:
    batch = seeds.ndim - 1
    grid = Grid(aval.shape, aval.sharding).with_shape((1,) * batch + aval.shape[batch:])
    if batch:
        seeds = lax.expand_dims(seeds, range(seeds.ndim, aval.ndim + 1))
    return mark_varying(aval.manual_axis_type.varying, generate_bits(seeds, grid))
