"""Replaces the GPU with the emulator, for jaxdrop's Triton back end."""

import contextlib
from unittest import mock

import jax
import numpy as np

from jaxdrop._attention.backends import device
from jaxdrop._attention.backends.triton import launch
from tests.emulator.compiler import compile_kernel

# The most that a block may use. Code for sm_80 must also fit the smallest Ampere GPU.
_SHARED_MEMORY_SIZES = {8.0: 99 * 1024, 9.0: 227 * 1024}


@contextlib.contextmanager
def emulate_gpu(compute_capability):
    """Makes `implementation="triton"` compile its kernels for a GPU, and run them on the CPU.

    JAX's caches do not know the compute capability. Clear them where one program uses two.
    """
    with (
        mock.patch.object(launch, "launch_kernel", _launch_in_emulator),
        mock.patch.object(device, "get_compute_capability", lambda: compute_capability),
        mock.patch.object(device, "get_triton_unsupported_reason", lambda: None),
    ):
        yield


def _launch_in_emulator(call):
    inputs, output_names = call.order_arguments()
    output_types = [call.outputs[name] for name in output_names]
    kernel = compile_kernel(
        call.function,
        tuple(x.dtype for x in (*inputs, *output_types)),
        round(10 * device.get_compute_capability()),
        constants=(("P", call.config),),
        num_warps=call.tiling.num_warps,
        num_stages=call.tiling.num_stages,
        **launch.get_compiler_options(call.tiling),
    )
    assert kernel.shared_memory_size <= _SHARED_MEMORY_SIZES[device.get_compute_capability()]
    # NaN reveals an element that the kernel does not write.
    fill_values = [0 if name in call.zeroed_outputs else np.nan for name in output_names]
    block_count = call.grid_size

    def run_kernel(*inputs):
        outputs = [
            np.full(x.shape, fill_value, x.dtype)
            for x, fill_value in zip(output_types, fill_values, strict=True)
        ]
        kernel.launch(block_count, [np.asarray(x) for x in inputs], outputs)
        return outputs

    outputs = jax.pure_callback(run_kernel, output_types, *inputs)
    return dict(zip(output_names, outputs, strict=True))
