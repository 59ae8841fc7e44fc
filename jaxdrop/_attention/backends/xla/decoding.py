"""The forward pass for one query on a CPU, which reads the keys and values in their own layout.

A matmul would first transpose the whole cache, which takes longer than the multiplication.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.backends.xla.passes import exp_scores, finalize_output
from jaxdrop._attention.backends.xla.tile import Chunk
from jaxdrop._attention.precision import is_native
from jaxdrop._attention.problem import Operands, Residuals, Settings, Target
from jaxdrop._core.noise import get_working_dtype


def is_supported(target: Target, settings: Settings, operands: Operands) -> bool:
    is_exact = is_native(settings.precision, get_working_dtype(operands.q.dtype))
    has_one_row = operands.q.shape[1:3] == (1, operands.k.shape[2])
    return target == Target("cpu") and is_exact and has_one_row and not settings.save_stats


def run_forward(chunk: Chunk) -> Residuals:
    tile, dtype = chunk.get_tile(), chunk.dtype
    q = lax.optimization_barrier(chunk.q.swapaxes(1, 2))  # Or XLA rescales q for each key.
    products = (q * chunk.operands.k.astype(dtype)).sum(-1)
    products = tile.apply_soft_cap(products.swapaxes(1, 2)[:, :, None])
    bias = tile.compute_scores(jnp.zeros_like(products))
    weights, row_max = exp_scores(jnp.where(bias == -np.inf, bias, products + bias))
    kept_weights = tile.apply_dropout(weights).transpose(0, 3, 1, 2)

    def sum_values(v: Array) -> Array:
        return (kept_weights * v.astype(dtype)).sum(1)[:, :, None]

    # Masked values are zeroed only if the output is not finite.
    output, v = sum_values(chunk.operands.v), chunk.operands.v
    key_mask = (bias != -np.inf).transpose(0, 3, 1, 2)
    output = lax.cond(
        jnp.isfinite(output).all(), lambda: output, lambda: sum_values(jnp.where(key_mask, v, 0))
    )
    return finalize_output(chunk, output, weights.sum(-1, keepdims=True), row_max)
