"""Descriptions of GPUs, for which XLA can compile without the hardware."""

import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import nvidia
import pytest
from jax.experimental import topologies

(PTXAS,) = (path for directory in nvidia.__path__ for path in Path(directory).glob("*/bin/ptxas"))

h100_only = pytest.mark.parametrize("gpu", ["H100"], indirect=True)


class KernelStats(NamedTuple):
    """The resource usage of one Triton kernel, as ptxas reports it."""

    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    name: str
    capability: float
    sm_count: int
    shared_kib: int

    @functools.cached_property
    def devices(self):
        description = f"""
            gpu_device_info {{
              cuda_compute_capability {{ major: {self.capability:.0f} }}
              core_count: {self.sm_count} fpus_per_core: 128 clock_rate_ghz: 1.98
              threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              shared_memory_per_block: 49152 l2_cache_size: 52428800
              shared_memory_per_block_optin: {self.shared_kib * 1024}
              shared_memory_per_core: {(self.shared_kib + 1) * 1024}
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              memory_bandwidth: 3352320000000 device_memory_size: 85000000000
            }}
            platform_name: "CUDA" device_description_str: "NVIDIA {self.name}"
        """
        jax.devices()  # Loads the CUDA plugin.
        return topologies.get_topology_desc(
            platform="cuda", target_config=description, topology="1x1x4"
        ).devices

    def make_mesh(self, axis_type="Auto", shape=(2, 2)):
        types = (getattr(jax.sharding.AxisType, axis_type),) * 2
        return jax.sharding.Mesh(np.reshape(self.devices, shape), ("a", "b"), types)

    def make_array_type(self, shape, dtype="bfloat16", mesh=None, spec=()):
        """Returns a `ShapeDtypeStruct` on the first device, or on `mesh`."""
        single_device = jax.sharding.make_single_device_sharding(self.devices[0])
        sharding = single_device if mesh is None else jax.NamedSharding(mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype), sharding=sharding)

    def compile(self, function, *arguments):
        """Returns the compiled program, and the Triton kernels that were compiled for it."""
        from jax_triton import triton_lib

        from jaxdrop._attention.backends.triton.kernels import passes

        for kernel in vars(passes).values():  # A cached kernel would not be recompiled.
            getattr(kernel, "_jT_kernel_cache", {}).clear()
        getattr(triton_lib, "_COMPILED_KERNEL_CACHE", {}).clear()
        kernels, original = [], triton_lib.compile_ttir_inplace

        def record_kernel(*arguments):
            result = original(*arguments)
            kernels.append(_run_ptxas(result))
            return result

        with mock.patch.object(triton_lib, "compile_ttir_inplace", record_kernel):
            return jax.jit(function).lower(*arguments).compile(), kernels


def _run_ptxas(result):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(result.binary)
        target = re.search(r"\.target (\w+)", result.binary)[1]
        command = [PTXAS, "-v", f"--gpu-name={target}", "kernel.ptx"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    registers, spilled = (
        int(re.search(pattern, process.stderr)[1])
        for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return KernelStats(result.name, registers, spilled, result.shared_mem_bytes)


def find_kernel_launches(compiled):
    """Returns the lines of a program that call a Triton kernel."""
    return re.findall(r'.*custom_call_target="triton_kernel_call.*', compiled.as_text())


GPU_TARGETS = {
    "A100": GpuTarget("A100-SXM4-80GB", 8.0, 108, 163),
    "H100": GpuTarget("H100 80GB HBM3", 9.0, 132, 227),
    "B200": GpuTarget("B200", 10.0, 148, 227),
}
