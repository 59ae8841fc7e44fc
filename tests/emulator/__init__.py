"""Runs the PTX that Triton generates for sm_80 to sm_90a, in NumPy.

It detects miscompiled kernels, which Triton's interpreter and compile-only tests cannot. Thread
blocks run one after another. The threads of a block run in lockstep, so a register is an array with
one element for each thread.

It raises `UnsupportedError` for an instruction that it does not model, and `KernelError` for an
out-of-bounds or misaligned access, a write to an input, or a shared-memory race between warps.

It does not model `ptxas`, jax-triton's launch, Blackwell, TMA, timing or register limits. It does
not detect races between blocks or within a warp, a missing fence, or a read of a wgmma's
accumulator before the wait. Approximate instructions give exact results.

To model a new instruction, add a function with `@register_instruction` under `instructions/`.
"""
