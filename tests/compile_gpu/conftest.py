"""Points XLA at this environment's assembler. `make compile-gpu` runs these tests."""

import os

import jax
import pytest

from jaxdrop._attention.backends import device
from tests.compile_gpu.targets import GPU_TARGETS, PTXAS

os.environ["PATH"] = f"{PTXAS.parent}{os.pathsep}{os.environ['PATH']}"
os.environ["XLA_FLAGS"] += f" --xla_gpu_cuda_data_dir={PTXAS.parents[1]}"
jax.config.update("jax_platforms", "cpu")


@pytest.fixture(params=GPU_TARGETS)
def gpu(request, monkeypatch):
    """Returns a `GpuTarget`, and makes jaxdrop use its compute capability."""
    gpu = GPU_TARGETS[request.param]
    monkeypatch.setattr(device, "get_compute_capability", lambda: gpu.capability)
    jax.clear_caches()
    return gpu
