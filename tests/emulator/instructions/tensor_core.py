"""Matrix multiply-accumulate, by a warp (mma) or by a warpgroup (wgmma).

In a fragment, lane `4 * g + t` of a warp holds rows `g` and `g + 8`, in columns that depend on `t`.
"""

import functools

import numpy as np

from tests.emulator.errors import KernelError, UnsupportedError
from tests.emulator.instructions.registry import register_instruction
from tests.emulator.operands import DTYPES, WARP_SIZE

_WARPS_PER_WARPGROUP = 4
_MMA, _WGMMA = r"mma\.sync\.aligned", r"wgmma\.mma_async\.sync\.aligned"


@register_instruction(rf"{_MMA}\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32", is_collective=True)
@register_instruction(rf"{_MMA}\.m16n8k8\.row\.col\.f32\.(tf32)\.tf32\.f32", is_collective=True)
def multiply_in_warp(block, ptx_type, destination, a, b, accumulator):
    a, b = _read_fragment(block, a, ptx_type), _read_fragment(block, b, ptx_type)
    _accumulate_product(block, destination, a, b, block.read_vector(accumulator, "f32"))


@register_instruction(rf"{_WGMMA}\.m64n(\d+)k16\.f32\.(b?f16)\.\2", is_collective=True)
@register_instruction(rf"{_WGMMA}\.m64n(\d+)k8\.f32\.(tf32)\.tf32", is_collective=True)
def multiply_in_warpgroup(
    block, column_count, ptx_type, destination, a, b, scale_d, scale_a, scale_b, *transpose_flags
):
    # There is no flag for `a` in registers, and none at all for tf32.
    is_a_transposed, is_b_transposed = (x == "1" for x in ("0", "0", *transpose_flags)[-2:])
    if isinstance(a, list):
        a = _read_fragment(block, a, ptx_type)
    else:
        a = _read_shared_matrix(block, a, 64, ptx_type, is_a_transposed)
        a = a.reshape(block.thread_count // WARP_SIZE, 16, -1)
    b = _read_shared_matrix(block, b, int(column_count), ptx_type, is_b_transposed)
    b = np.repeat(b, _WARPS_PER_WARPGROUP, 0) * (int(scale_a) * int(scale_b))
    is_accumulated = block.read(scale_d, "pred")[:, None]
    accumulator = np.where(is_accumulated, block.read_vector(destination, "f32"), 0)
    _accumulate_product(block, destination, a, b, accumulator)


def _accumulate_product(block, destination, a, b, accumulator):
    """Sets `destination` to `a @ b.T + accumulator`. Axis 0 of `a` and `b` is the warp."""
    product = (a @ b.swapaxes(1, 2)).reshape(len(a), 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    block.write_vector(destination, product.reshape(block.thread_count, -1) + accumulator)


def _decode_elements(data, ptx_type):
    """Returns the float32 values of an operand's bits. Tensor cores truncate float32 to tf32."""
    if ptx_type == "tf32":
        return (data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return data.view(DTYPES[ptx_type]).astype(np.float32)


def _read_fragment(block, registers, ptx_type):
    """Returns a matrix in registers, with shape (warp_count, 8 or 16, k)."""
    words = block.read_vector(registers, "b32").reshape(-1, 8, 4, 2, len(registers) // 2)
    words = words.transpose(0, 4, 1, 3, 2).copy()
    return _decode_elements(words.reshape(len(words), -1, 8), ptx_type)


def _read_shared_matrix(block, operand, row_count, ptx_type, is_transposed):
    """Returns a matrix in shared memory, with shape (warpgroup_count, row_count, k)."""
    descriptors = block.read(operand, "b64").reshape(-1, _WARPS_PER_WARPGROUP * WARP_SIZE)
    if (descriptors != descriptors[:, :1]).any():
        raise KernelError("the threads of a warpgroup pass different descriptors")
    layout = row_count, 4 if ptx_type == "tf32" else 2, is_transposed
    addresses = np.concatenate([_decode_descriptor(int(x), *layout) for x in descriptors[:, 0]])
    first_warps = _WARPS_PER_WARPGROUP * np.arange(len(descriptors), dtype=np.uint32)
    warp_masks = np.repeat(np.uint32(0b1111) << first_warps, row_count)[:, None]
    block.async_groups["wgmma"][-1].append((addresses, warp_masks))
    data = block.shared_memory.read(addresses, warp_masks)
    return _decode_elements(data, ptx_type).reshape(len(descriptors), row_count, -1)


@functools.cache
def _decode_descriptor(descriptor, row_count, element_size, is_transposed):
    """Returns the byte addresses of the matrix that a descriptor names, as (row_count, 32)."""
    start, leading_offset, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    swizzle_size = (0, 128, 64, 32)[descriptor >> 62]
    if not swizzle_size or descriptor >> 49 & 7:
        raise UnsupportedError("a descriptor has a base offset, or no swizzle")
    row, k, byte = np.ogrid[:row_count, : 32 // element_size, :element_size]
    if is_transposed:
        atom_index, offsets = np.divmod(row * element_size, swizzle_size)
        offsets = offsets + atom_index * leading_offset + k % 8 * swizzle_size + k // 8 * stride
    else:
        offsets = row % 8 * swizzle_size + row // 8 * stride + k * element_size
    addresses = (start + offsets + byte).reshape(row_count, 32)
    return addresses ^ (addresses >> 7) % (swizzle_size // 16) << 4
