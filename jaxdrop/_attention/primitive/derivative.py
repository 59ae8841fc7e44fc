"""The derivative rules: a custom VJP that joins the two passes, and a JVP for each pass."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxdrop._attention.backends.xla import XLA
from jaxdrop._attention.primitive.batching import add_vmap_rule, run_backend
from jaxdrop._attention.primitive.lowering import bind_pass
from jaxdrop._attention.primitive.sharding import get_result_shardings
from jaxdrop._attention.problem import Operands, Residuals, Results, Settings, Target, get_mesh
from jaxdrop._core.backward import encode_static_residual, is_forward_mode

_run_pass = jax.custom_jvp(add_vmap_rule(bind_pass), nondiff_argnums=(0,))


@_run_pass.defjvp
def _compute_pass_jvp(settings: Settings, primals: Any, tangents: Any) -> Any:
    """Differentiates a pass itself. The tangents always come from the XLA back end."""
    mesh = get_mesh(primals[0])
    device_count = jax.device_count() if mesh.empty else mesh.size
    target = Target(jax.default_backend(), device_count, differentiable=True)
    xla_pass: Any = functools.partial(run_backend, XLA, target, settings)
    if mesh.explicit_axes:
        shardings = get_result_shardings(settings, *primals)
        xla_pass = jax.sharding.auto_axes(xla_pass, axes=mesh.explicit_axes, out_sharding=shardings)
    return _run_pass(settings, *primals), jax.jvp(xla_pass, primals, tangents)[1]


def compute_attention(settings: Settings, operands: Operands) -> Results:
    """Returns a problem's results, with a backward pass that stores no weights."""
    function = _compute_primal if is_forward_mode() else _attention_with_vjp
    return cast(Results, function(settings, operands))


def _compute_primal(settings: Settings, operands: Operands) -> Results:
    settings = dataclasses.replace(settings, save_stats=settings.return_residual)
    return _make_results(settings, _run_pass(settings, operands))


def _make_results(settings: Settings, saved: Residuals) -> Results:
    if not settings.return_residual or saved.log2_row_sum is None:
        return Results(saved.output)
    return Results(saved.output, jnp.where(saved.is_empty, -np.inf, saved.log_sum_exp))


def _run_vjp_forward(settings: Settings, primals: Any) -> tuple[Results, Any]:
    operands = custom_vjp_primal_tree_values(primals)
    saved = _run_pass(dataclasses.replace(settings, save_stats=True), operands)
    optional = {name: getattr(primals, name) for name in ("scale", "bias", "relative_bias")}
    flags = {
        name: encode_static_residual(int(x.perturbed))
        for name, x in optional.items()
        if x is not None
    }
    return _make_results(settings, saved), (operands, saved, flags)


def _run_vjp_backward(settings: Settings, residuals: Any, cotangents: Results) -> tuple[Operands]:
    operands, saved, flags = residuals
    d_output, d_residual = cotangents.output, cotangents.residual
    is_zero = isinstance(d_residual, SymbolicZero)
    cotangents = Results(
        jnp.zeros_like(saved.output) if isinstance(d_output, SymbolicZero) else d_output,
        None if d_residual is None or is_zero else jnp.where(saved.is_empty, 0, d_residual),
    )
    gradients = tuple(name for name, flag in flags.items() if len(flag))
    settings = dataclasses.replace(settings, save_stats=True, gradients=gradients)
    return (_run_pass(settings, operands, saved, cotangents),)


_attention_with_vjp = jax.custom_vjp(_compute_primal, nondiff_argnums=(0,))
_attention_with_vjp.defvjp(_run_vjp_forward, _run_vjp_backward, symbolic_zeros=True)
