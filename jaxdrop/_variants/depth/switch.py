"""A `lax.switch` whose backward pass needs the memory of one branch, not of all branches.

JAX gives each branch its own residuals, fills those of the other branches with zeros, and copies
the weights into them. Here the branches share one set of buffers, and no operand is copied.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import eval_jaxpr
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jax.extend.core.primitives import remat_p

from jaxdrop._core.axes import get_varying_axes, make_zeros_from_aval, mark_varying
from jaxdrop._core.backward import encode_static_residual, is_forward_mode
from jaxdrop._variants.depth.rows import merge_shards, split_shards

# Extra residual slots, for a later derivative that perturbs more operands than the first.
_SPARE_SLOTS = 8


class TracedBranch(NamedTuple):
    """A traced function of no arguments."""

    jaxpr: Jaxpr
    operands: Sequence[Any]  # The arrays that it closes over.
    output_shapes: Any  # The shapes and dtypes of its outputs.

    @staticmethod
    def trace(function: Callable[[], Any]) -> "TracedBranch":
        """Traces `function`, which is not called again."""
        traced, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
        return TracedBranch(traced.jaxpr, traced.consts, shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class _BranchFunction:
    """A branch, as a function of the operands of all branches."""

    jaxpr: Jaxpr
    operand_indices: list[int]  # The indices of its operands among those of all branches.
    varying: list[frozenset[Hashable]]  # For each output, the union of all branches' varying axes.

    def __call__(self, *operands: Array) -> list[Array]:
        outputs = eval_jaxpr(self.jaxpr, [operands[i] for i in self.operand_indices])
        return list(map(mark_varying, self.varying, map(jnp.asarray, outputs)))


def switch(index: Array, branches: Sequence[TracedBranch], shard_count: int) -> Any:
    """Returns the result of `branches[index]`. The branches are sorted by increasing memory use.

    Inside `shard_map`, all shards use the maximum `index`, since a branch may contain collectives.
    `shard_count` is the number of devices over which a batch axis may be sharded.
    """
    operands = {id(x): x for branch in branches for x in branch.operands}
    indices = {operand_id: i for i, operand_id in enumerate(operands)}
    output_avals: list[list[Any]] = [[v.aval for v in branch.jaxpr.outvars] for branch in branches]
    varying = [
        frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
        for avals in zip(*output_avals, strict=True)
    ]
    functions = tuple(
        _BranchFunction(branch.jaxpr, [indices[id(x)] for x in branch.operands], varying)
        for branch in branches
    )
    index = _synchronize_index(index)
    if is_forward_mode():
        outputs: Any = lax.switch(index, functions, *operands.values())
    else:
        outputs = _switch(_SwitchConfig(functions, shard_count), index, list(operands.values()))
    return jax.tree.unflatten(jax.tree.structure(branches[-1].output_shapes), outputs)


def _synchronize_index(index: Array) -> Array:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    is_tracked = manual and get_varying_axes(lax.axis_index(manual[0]))
    axes = tuple(sorted(get_varying_axes(index), key=str)) if is_tracked else manual
    return lax.pmax(index, axes) if axes else index


@dataclasses.dataclass(frozen=True, eq=False)
class _SwitchConfig:
    """The static arguments of one call of `switch`."""

    functions: tuple[_BranchFunction, ...]
    shard_count: int
    plans: list["_VjpPlan"] = dataclasses.field(default_factory=list)  # One for each derivative.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _switch(config: _SwitchConfig, index: Array, operands: list[Array]) -> list[Array]:
    return lax.switch(index, config.functions, *operands)


def _is_saveable(primitive: Primitive, *_: Any, **params: Any) -> bool:
    """A checkpoint policy: saves matmuls and convolutions, and recomputes what XLA can fuse."""
    if primitive is lax.dot_general_p:
        return not any(params["dimension_numbers"][1])  # Attention's products are not stored.
    return primitive is lax.conv_general_dilated_p


def _has_conflicting_checkpoint(jaxpr: Jaxpr, in_checkpoint: bool = False) -> bool:
    """Returns whether a `checkpoint` in `jaxpr` recomputes a value that `_is_saveable` saves."""
    return any(
        (in_checkpoint and _is_saveable(equation.primitive, **equation.params))
        or any(
            _has_conflicting_checkpoint(inner, in_checkpoint or equation.primitive is remat_p)
            for inner in jaxprs_in_params(equation.params)
        )
        for equation in jaxpr.eqns
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _BranchVjp:
    """The forward and backward passes of one branch."""

    forward: Any  # A closed jaxpr from the operands to the outputs and the residuals.
    vjp_treedef: Any  # The treedef that unflattens the residuals into the VJP function.
    residuals: list[Any]  # The abstract value of each residual.
    sources: list[int]  # Each residual's index in the operands followed by the buffers.

    def run_forward(self, operands: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Returns the outputs and the residuals."""
        results = eval_jaxpr(self.forward.jaxpr, self.forward.consts, *operands)
        count = len(results) - len(self.sources)
        return results[:count], results[count:]


class _VjpPlan(NamedTuple):
    """The derivative with respect to some of the operands."""

    passes: list[_BranchVjp]
    perturbed: list[bool]
    capacity: int  # The number of buffer slots, which is the same for all plans of a call.
    saves_buffers: bool  # If False, the buffers exceed `capacity` and are recomputed.


def _trace_vjp(
    function: _BranchFunction, operands: list[Array], perturbed: list[bool], buffers: list[Any]
) -> _BranchVjp:
    """Traces both passes of `function`, and appends any missing residual types to `buffers`."""

    def run_forward(*operands: Array) -> Any:
        def call_perturbed(*primals: Array) -> list[Array]:
            remaining = iter(primals)
            pairs = zip(operands, perturbed, strict=True)
            return function(*(next(remaining) if is_perturbed else x for x, is_perturbed in pairs))

        checkpointed = jax.checkpoint(call_perturbed, prevent_cse=False, policy=_is_saveable)
        primals = (x for x, is_perturbed in zip(operands, perturbed, strict=True) if is_perturbed)
        has_checkpoint = _has_conflicting_checkpoint(function.jaxpr)
        return jax.vjp(call_perturbed if has_checkpoint else checkpointed, *primals)

    traced, (outputs, vjp_fn) = jax.make_jaxpr(run_forward, return_shape=True)(*operands)
    slots = {id(variable): i for i, variable in enumerate(traced.jaxpr.invars)}
    residuals, sources = traced.jaxpr.outvars[len(outputs) :], []
    for variable in residuals:
        if id(variable) not in slots:
            free_slots = [
                i
                for i, buffer in enumerate(buffers, len(operands))
                if i not in sources and _fits_buffer(variable.aval, buffer)
            ]
            if not free_slots:
                free_slots = [len(operands) + len(buffers)]
                buffers.append(variable.aval)
            slots[id(variable)] = min(free_slots, key=lambda i: buffers[i - len(operands)].size)
        sources.append(slots[id(variable)])
    return _BranchVjp(traced, jax.tree.structure(vjp_fn), [v.aval for v in residuals], sources)


def _fits_buffer(residual: Any, buffer: Any) -> bool:
    def get_signature(aval: Any) -> tuple[Any, ...]:
        return aval.dtype, aval.ndim, tuple(aval.sharding.spec), aval.manual_axis_type

    if get_signature(residual) != get_signature(buffer):
        return False
    if jnp.issubdtype(residual.dtype, jax.dtypes.prng_key):  # Keys cannot be padded.
        return residual.shape == buffer.shape
    return all(0 < a <= b or a == b for a, b in zip(residual.shape, buffer.shape, strict=True))


def _resize_array(x: Array, shape: tuple[int, ...], shard_count: int) -> Array:
    """Pads or slices the end of each shard of `x` to reach `shape`, without communication."""
    for axis, (old, new) in enumerate(zip(jnp.shape(x), shape, strict=True)):
        if old != new:
            count = 1 if old % shard_count or new % shard_count else shard_count
            x = split_shards(x, axis, count)
            if new < old:
                x = lax.slice_in_dim(x, 0, new // count, axis=axis + 1)
            else:
                padding = [(0, (new - old) // count * (i == axis + 1), 0) for i in range(x.ndim)]
                x = lax.pad(x, jnp.zeros((), x.dtype), padding)
            x = merge_shards(x, axis)
    return x


def _hide_from_checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides `function` from an outer `checkpoint` policy, which would save in all branches."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(functools.partial(jax.jvp, function))
    return wrapped


def _switch_fwd(
    config: _SwitchConfig, index: CustomVJPPrimal, primals: list[CustomVJPPrimal]
) -> tuple[list[Array], Any]:
    operands, perturbed = [x.value for x in primals], [x.perturbed for x in primals]
    buffers: list[Any] = []
    largest_first = reversed(config.functions)
    passes = [_trace_vjp(f, operands, perturbed, buffers) for f in largest_first][::-1]
    capacity = config.plans[0].capacity if config.plans else 2 * len(buffers) + _SPARE_SLOTS
    saves_buffers = len(buffers) <= capacity
    plan_id = encode_static_residual(len(config.plans))
    config.plans.append(_VjpPlan(passes, perturbed, capacity, saves_buffers))

    def run_branch(vjp: _BranchVjp, *operands: Array) -> tuple[list[Array], list[Array]]:
        outputs, residuals = vjp.run_forward(operands)
        stored = dict(zip(vjp.sources, residuals, strict=True))
        return outputs, [
            _resize_array(stored[i], buffer.shape, config.shard_count)
            if i in stored
            else make_zeros_from_aval(buffer)
            for i, buffer in enumerate(buffers if saves_buffers else [], len(operands))
        ]

    @_hide_from_checkpoint
    def run_switch(index: Array, *operands: Array) -> tuple[list[Array], list[Array]]:
        return lax.switch(index, [functools.partial(run_branch, vjp) for vjp in passes], *operands)

    outputs, saved = run_switch(index.value, *operands)
    padding = [plan_id] * (capacity - len(saved))
    return outputs, (plan_id, index.value, [*operands, *saved, *padding])


def _switch_bwd(
    config: _SwitchConfig, saved: Any, cotangents: list[Any]
) -> tuple[None, list[Array | None]]:
    plan_id, index, arrays = saved
    plan = config.plans[len(plan_id)]

    def run_branch(vjp: _BranchVjp) -> tuple[Array, ...]:
        if plan.saves_buffers:
            pairs = zip(vjp.sources, vjp.residuals, strict=True)
            residuals = [
                _resize_array(arrays[i], aval.shape, config.shard_count) for i, aval in pairs
            ]
        else:
            _, residuals = vjp.run_forward(arrays[: len(plan.perturbed)])
        return vjp.vjp_treedef.unflatten(residuals)(list(map(_instantiate_zero, cotangents)))

    gradients = iter(lax.switch(index, [functools.partial(run_branch, vjp) for vjp in plan.passes]))
    return None, [next(gradients) if is_perturbed else None for is_perturbed in plan.perturbed]


def _instantiate_zero(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    aval: Any = cotangent.aval
    return (
        np.zeros(aval.shape, aval.dtype)
        if aval.dtype == jax.dtypes.float0
        else make_zeros_from_aval(aval)
    )


_switch.defvjp(_switch_fwd, _switch_bwd, symbolic_zeros=True)
