"""The XLA back end, in plain JAX, which runs on every platform."""

from jaxdrop._attention.backends.xla.chunks import run_backward, run_forward
from jaxdrop._attention.problem import OPTIONS, Backend

XLA = Backend(
    name="xla",
    platform=None,
    supports=OPTIONS,
    get_unsupported_reason=lambda settings, operands: None,
    is_default=lambda: True,
    forward=run_forward,
    backward=run_backward,
)
