"""Compiles a Triton function to PTX without a GPU, as jax-triton does."""

import functools

import numpy as np

from tests.emulator.kernel import Kernel

_TRITON_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"} | {
    f"{prefix}int{bit_count}": f"{prefix or 'i'}{bit_count}"
    for prefix in ("", "u")
    for bit_count in (8, 16, 32, 64)
}


@functools.cache
def compile_kernel(function, dtypes, architecture, constants=(), **options):
    """Returns the parsed PTX of `function`.

    Args:
        function: A `triton.jit` function, whose arguments are pointers and constants.
        dtypes: The element type of each pointer. Every pointer is aligned to 16 bytes.
        architecture: The target, such as 90 for sm_90.
        constants: The name and value of each `tl.constexpr` argument, as pairs.
        **options: Options of Triton's CUDA back end, such as `num_warps`.
    """
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import ASTSource

    target, constants = GPUTarget("cuda", architecture, 32), dict(constants)
    backend, context, metadata = CUDABackend(target), ir.context(), {}
    options = backend.parse_options(options)
    pointer_names = [name for name in function.arg_names if name not in constants]
    pointer_types = [f"*{_TRITON_TYPES[np.dtype(dtype).name]}" for dtype in dtypes]
    signature = dict(zip(pointer_names, pointer_types, strict=True))
    signature |= dict.fromkeys(constants, "constexpr")
    alignments = {(index,): [["tt.divisibility", 16]] for index in range(len(dtypes))}
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options), backend.get_module_map()
    module = ASTSource(function, signature, constants, alignments)
    module = module.make_ir(target, options, *codegen, context)
    for run_stage in (backend.make_ttir, backend.make_ttgir, backend.make_llir, backend.make_ptx):
        module = run_stage(module, metadata, options, architecture)
    return Kernel(module, metadata["shared"])
