"""The table of back ends, and the selection of one for a problem."""

from jaxdrop._attention.backends.cudnn import CUDNN
from jaxdrop._attention.backends.triton import TRITON
from jaxdrop._attention.backends.xla import XLA
from jaxdrop._attention.problem import Backend, Operands, Settings, get_used_options, is_symbolic

BACKENDS = {backend.name: backend for backend in (CUDNN, TRITON, XLA)}  # Fastest first.


def select_backend(settings: Settings, operands: Operands, platform: str) -> Backend:
    """Returns the back end in `settings.implementation`, or else the fastest supported one."""
    if settings.implementation is None:
        return next(
            backend
            for backend in BACKENDS.values()
            if backend.platform in (None, platform)
            and backend.is_default()
            and _get_unsupported_reason(backend, settings, operands) is None
        )
    backend = BACKENDS[settings.implementation]
    if reason := _get_unsupported_reason(backend, settings, operands):
        raise ValueError(
            f"attention: implementation={backend.name!r} {reason}. "
            "Pass implementation=None to select one that supports these arguments."
        )
    return backend


def _get_unsupported_reason(backend: Backend, settings: Settings, operands: Operands) -> str | None:
    if unsupported := get_used_options(settings, operands) - backend.supports:
        return f"does not support {', '.join(sorted(unsupported))}"
    sizes = *operands.q.shape, *operands.k.shape
    if backend.platform is not None and is_symbolic(*sizes):
        return f"does not support symbolic shapes, got {operands.q.shape} and {operands.k.shape}"
    return backend.get_unsupported_reason(settings, operands)
