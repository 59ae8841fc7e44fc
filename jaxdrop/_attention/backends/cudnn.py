"""cuDNN's attention through `jax.nn`, for problems without dropout."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdrop._attention.backends import device
from jaxdrop._attention.precision import is_native
from jaxdrop._attention.problem import Backend, Operands, Residuals, Results, Settings, Target

# CUDA's limit on a grid's y and z axes, along which cuDNN lays out heads and examples.
_MAX_GRID_SIZE = 65535


def _get_unsupported_reason(settings: Settings, operands: Operands) -> str | None:
    _, heads, q_len, kv_len = operands.weights_shape
    dtype, head_dim, value_dim = operands.q.dtype, operands.q.shape[-1], operands.v.shape[-1]
    if dtype not in (jnp.float16, jnp.bfloat16):
        return f"needs float16 or bfloat16, got {dtype}"
    if not is_native(settings.precision, dtype):
        return f"cannot multiply {dtype} with precision={settings.precision}"
    if not 0 < head_dim <= 128 or head_dim % 8 or value_dim != head_dim:
        return f"needs one head_dim in 8, 16, ... 128, got {head_dim} and {value_dim}"
    is_causal = settings.right == 0 and q_len == kv_len
    if not is_causal and (settings.left, settings.right) != (None, None):
        return "supports a window or is_causal only as causal attention with equal lengths"
    if q_len % 2 or kv_len % 2:
        return f"needs even lengths, got {q_len} and {kv_len}"
    batch_size = operands.total_batch_size
    if max(batch_size, heads) > _MAX_GRID_SIZE:
        return f"supports up to {_MAX_GRID_SIZE} examples and heads, got {batch_size} and {heads}"
    return device.get_unsupported_reason()


def _run_forward(target: Target, settings: Settings, operands: Operands) -> Residuals:
    if not settings.save_stats:
        return Residuals(_call_cudnn(settings, operands.q, operands.k, operands.v))
    output, vjp_fn = _compute_vjp(settings, operands)
    (log_sum_exp,) = filter(_is_log_sum_exp, jax.tree.leaves(vjp_fn))
    return Residuals(output, jnp.zeros_like(log_sum_exp)[..., None], log_sum_exp[..., None])


def _run_backward(
    target: Target, settings: Settings, operands: Operands, saved: Residuals, cotangents: Results
) -> Operands:
    output, vjp_fn = _compute_vjp(settings, operands)

    def restore_residual(residual: Array) -> Array:
        if _is_log_sum_exp(residual):
            return saved.log_sum_exp[..., 0]
        return saved.output if residual is output else residual

    # With the saved residuals substituted, this second forward pass is dead code.
    return Operands(*jax.tree.map(restore_residual, vjp_fn)(cotangents.output))


def _compute_vjp(settings: Settings, operands: Operands) -> tuple[Array, Any]:
    return jax.vjp(functools.partial(_call_cudnn, settings), operands.q, operands.k, operands.v)


def _is_log_sum_exp(residual: Array) -> bool:
    """Identifies the float32 log-sum-exp, which `jax.nn` itself returns only in 16 bits."""
    return residual.dtype == np.float32 and residual.ndim == 3


def _call_cudnn(settings: Settings, q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=settings.scale,
        is_causal=settings.right == 0,
        local_window_size=None if settings.left is None else (settings.left, 0),
        implementation="cudnn",
    )


# cuDNN supports a mask only as a dense bias, and does not return zeros for a fully masked row.
CUDNN = Backend(
    name="cudnn",
    platform="cuda",
    supports=frozenset({"left", "right"}),
    get_unsupported_reason=_get_unsupported_reason,
    is_default=lambda: True,
    forward=_run_forward,
    backward=_run_backward,
)
