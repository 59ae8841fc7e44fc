"""The GPU and the installed packages that the GPU back ends require."""

import functools
import importlib.metadata

import jax

from jaxdrop._core.jax_compat import has_triton_bindings


@functools.cache
def get_compute_capability() -> float:
    """Returns the compute capability of the first local CUDA device, or 0 if there is none."""
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    return float(device.compute_capability) if is_cuda else 0.0


def get_unsupported_reason() -> str | None:
    """Returns the reason that the local device cannot run GPU kernels, or None."""
    if get_compute_capability() < 8:
        return f"needs an NVIDIA GPU, Ampere or later, got {jax.local_devices()[0].device_kind}"
    return None


@functools.cache
def get_triton_unsupported_reason() -> str | None:
    """Returns the reason that the installed packages cannot launch Triton kernels, or None."""
    if not has_triton_bindings():
        version = importlib.metadata.version("jaxlib")
        return f"needs a CUDA plugin that matches jaxlib, as from jax[cuda13]=={version}"
    try:
        importlib.import_module("jax_triton")
    except ImportError as error:
        return f"needs jax-triton, which jaxdrop's `gpu` extra installs ({error})"
    return None
