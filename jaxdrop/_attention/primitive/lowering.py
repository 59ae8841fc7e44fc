"""A pass as one primitive, so that its back end is selected at lowering.

Only then is it known on which platform the pass runs, whether XLA will partition it across devices,
and whether it is being exported.
"""

import functools
import math
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdrop._attention.backends.table import select_backend
from jaxdrop._attention.backends.xla import XLA
from jaxdrop._attention.primitive import sharding
from jaxdrop._attention.primitive.batching import run_backend
from jaxdrop._attention.problem import Pass, Settings, Target, get_mesh, get_result_types
from jaxdrop._core.axes import get_varying_axes, mark_varying


def bind_pass(settings: Settings, *arrays: Any) -> Any:
    """Binds the primitive for a forward or backward pass, on any mesh."""
    rule = _make_rule_marker() if sharding.needs_custom_partitioning(settings, arrays[0]) else None
    return _make_pass(rule)(settings, *arrays)


def _make_pass(rule: Any) -> Pass:
    def bind(settings: Settings, *arrays: Any) -> Any:
        leaves, tree = jax.tree.flatten(arrays)
        results = _pass_p.bind(
            *leaves, settings=settings, tree=tree, rule=rule, x64=jax.enable_x64.value
        )
        return jax.tree.structure(get_result_types(settings, *arrays)).unflatten(results)

    return bind


@functools.cache
def _make_rule_marker() -> Any:
    """Returns a jaxpr that never runs, to mark a pass that lowers to `custom_partitioning`.

    JAX provides the device assignment at lowering only if the traced program contains one.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="->")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(identity)(False)


def _abstract_eval(*avals: Any, settings: Settings, tree: Any, **_: Any) -> list[Any]:
    arrays = tree.unflatten(avals)
    results = get_result_types(settings, *arrays)
    shardings = sharding.get_result_shardings(settings, *arrays)
    return [
        arrays[0].q.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=named)
        for x, named in zip(jax.tree.leaves(results), jax.tree.leaves(shardings), strict=True)
    ]


def _lower_pass(
    platform: str, context: Any, *values: Any, settings: Settings, tree: Any, rule: Any, x64: bool
) -> Any:
    module, operands = context.module_context, tree.unflatten(context.avals_in)[0]
    # JAX cannot export kernels or partitioning callbacks, so the default back end is then XLA.
    is_export = module.lowering_parameters.for_export and settings.implementation in (None, "xla")
    target, backend = Target(platform, _count_devices(module.axis_context)), XLA
    if get_mesh(operands).explicit_axes:
        function = functools.partial(sharding.run_on_explicit_axes, _make_pass(rule))
    elif rule is not None and not is_export:
        function = functools.partial(sharding.run_on_auto_axes, _make_pass(None))
    else:
        if target.device_count == 1 and not is_export:
            backend = select_backend(settings, operands, platform)
        function = functools.partial(run_backend, backend, target)

    def run_flat(*leaves: Array) -> list[Array]:
        results = jax.tree.leaves(function(settings, *tree.unflatten(leaves)))
        return [mark_varying(get_varying_axes(*leaves), x) for x in results]

    with backend.lowering_context(), jax.enable_x64(x64):
        return mlir.lower_fun(run_flat)(context, *values)


def _count_devices(context: Any) -> int:
    """Returns the number of devices across which XLA may still partition the computation."""
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(
            n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes
        )
    return context.num_devices


@functools.partial(jax.jit, static_argnames=("settings", "tree", "rule", "x64"))
def _run_eagerly(*leaves: Array, **parameters: Any) -> list[Array]:
    return _pass_p.bind(*leaves, **parameters)


_pass_p = Primitive("jaxdrop_attention")
_pass_p.multiple_results = True
_pass_p.def_abstract_eval(_abstract_eval)
_pass_p.def_impl(jax.disable_jit(False)(_run_eagerly))
mlir.register_lowering(_pass_p, functools.partial(_lower_pass, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_pass_p, functools.partial(_lower_pass, _platform), platform=_platform)
