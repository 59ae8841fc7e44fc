"""jaxdrop's fused kernels for NVIDIA GPUs."""

import jax.numpy as jnp

from jaxdrop._attention.backends import device
from jaxdrop._attention.backends.triton.config import get_input_precision
from jaxdrop._attention.backends.triton.launch import override_ptx_version
from jaxdrop._attention.backends.triton.passes import run_backward, run_forward
from jaxdrop._attention.problem import Backend, Operands, Settings


def _get_unsupported_reason(settings: Settings, operands: Operands) -> str | None:
    q, k, v = operands.q, operands.k, operands.v
    _, heads, q_len, kv_len = operands.weights_shape
    head_dim = max(q.shape[-1], v.shape[-1])
    if q.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32):
        return f"needs float16, bfloat16 or float32, got {q.dtype}"
    if get_input_precision(settings.precision, q.dtype) is None:
        return f"cannot multiply {q.dtype} with precision={settings.precision}"
    if head_dim > 256 or 0 in (q.shape[-1], v.shape[-1]):
        return f"supports head_dim up to 256, got {q.shape[-1]} and {v.shape[-1]}"
    if max(q_len, kv_len) * heads * head_dim >= 2**30:
        return f"needs under 2^30 elements for each example, got q {q.shape} and k {k.shape}"
    if operands.total_batch_size * heads * -(-max(q_len, kv_len) // 16) >= 2**31:
        return f"needs under 2^31 blocks of 16 queries or keys, got q {q.shape} and k {k.shape}"
    return device.get_unsupported_reason() or device.get_triton_unsupported_reason()


def _is_default() -> bool:
    """Returns whether the code for this GPU's architecture has been tested on hardware.

    An H100 has run both the Hopper code and the code for compute capability 8. The code for newer
    GPUs uses other instructions, and has only been compiled.
    """
    return 8 <= device.get_compute_capability() <= 9


TRITON = Backend(
    name="triton",
    platform="cuda",
    supports=frozenset(
        {"dropout", "scale", "bias", "relative_bias", "logits_soft_cap", "return_residual"}
        | {"mask", "segment_ids", "shared_segments", "left", "right", "query_offset"}
        | {"query_seq_lengths", "key_value_seq_lengths", "prefix_lengths"}
    ),
    get_unsupported_reason=_get_unsupported_reason,
    is_default=_is_default,
    forward=run_forward,
    backward=run_backward,
    lowering_context=override_ptx_version,
)
