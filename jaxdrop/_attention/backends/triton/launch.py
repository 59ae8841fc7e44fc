"""Launches a kernel through jax-triton. Triton itself is imported at the first launch."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import warnings
from collections.abc import Iterator
from typing import Any

from jax import Array, ShapeDtypeStruct

from jaxdrop._attention.backends import device
from jaxdrop._attention.backends.triton.config import KernelConfig
from jaxdrop._attention.backends.triton.tiling import Tiling

# Triton emits the newest PTX that its own ptxas accepts, but JAX's ptxas is the one that runs. So
# request the oldest PTX version that supports the GPU, and at least CUDA 12.1's, as JAX requires.
_MIN_PTX_VERSIONS = {10.0: 86, 10.3: 88, 11.0: 90, 12.0: 87, 12.1: 88}
_CUDA_12_1_PTX = 81


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch. Arrays are keyed by the kernel's argument names."""

    kernel: str
    config: KernelConfig
    tiling: Tiling
    grid_size: int
    inputs: dict[str, Array | None]
    outputs: dict[str, ShapeDtypeStruct]
    zeroed_outputs: tuple[str, ...] = ()  # The outputs that the kernel accumulates into.

    @property
    def function(self) -> Any:
        return getattr(importlib.import_module(".kernels.passes", __package__), self.kernel)

    def order_arguments(self) -> tuple[list[Array], list[str]]:
        """Returns the inputs, with q in place of absent ones, and the names of the outputs."""
        names = [name for name in self.function.arg_names if name != "P"]
        inputs = [self.inputs[name] for name in names if name not in self.outputs]
        q: Any = self.inputs["Q"]
        return [q if x is None else x for x in inputs], [n for n in names if n in self.outputs]


def launch_kernel(call: Launch) -> dict[str, Array]:
    jax_triton = importlib.import_module("jax_triton")
    inputs, names = call.order_arguments()
    options: dict[str, Any] = {"enable_fp_fusion": True}
    if _has_backend_options():
        options = {"backend_options": get_compiler_options(call.tiling)}
    with warnings.catch_warnings():
        # jax-triton 0.4 deprecates these arguments, but 0.3, the last for Python 3.11, needs them.
        warnings.filterwarnings("ignore", "out_shape|zeroed_outputs", DeprecationWarning)
        results = jax_triton.triton_call(
            *inputs,
            kernel=call.function,
            name=f"jaxdrop_{call.kernel}",
            out_shape=[call.outputs[name] for name in names],
            zeroed_outputs=tuple(map(names.index, call.zeroed_outputs)),
            grid=call.grid_size,
            num_warps=call.tiling.num_warps,
            num_stages=call.tiling.num_stages,
            compute_capability=round(10 * device.get_compute_capability()),
            P=call.config,
            **options,
        )
    return dict(zip(names, results, strict=True))


def get_compiler_options(tiling: Tiling) -> dict[str, Any]:
    """Returns the options for Triton's CUDA back end."""
    version = _get_ptx_version()
    return {"enable_fp_fusion": True, "ptx_version": version, "maxnreg": tiling.max_registers}


@contextlib.contextmanager
def override_ptx_version() -> Iterator[None]:
    """Sets the PTX version while a kernel is lowered, for jax-triton 0.3, which has no option."""
    if _has_backend_options():
        yield
        return
    backend = importlib.import_module("triton.backends.nvidia.compiler").CUDABackend
    parse = backend.parse_options

    def parse_with_version(self: Any, options: dict[str, Any]) -> Any:
        return parse(self, options | {"ptx_version": _get_ptx_version()})

    backend.parse_options = parse_with_version
    try:
        yield
    finally:
        backend.parse_options = parse


@functools.cache
def _has_backend_options() -> bool:
    return not importlib.metadata.version("jax-triton").startswith("0.3.")


def _get_ptx_version() -> int | None:
    capability = device.get_compute_capability()
    return _CUDA_12_1_PTX if capability < 10 else _MIN_PTX_VERSIONS.get(capability)
