"""Moves between registers, shared memory and global memory."""

import numpy as np

from tests.emulator.errors import UnsupportedError
from tests.emulator.instructions.registry import ANY_TYPE, register_instruction
from tests.emulator.operands import DTYPES, WARP_SIZE, as_vector

_MATRIX_SUFFIX = r"\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16"


@register_instruction(rf"mov\.{ANY_TYPE}")
@register_instruction(r"ld\.param\.([bu]64)")
def move_value(block, ptx_type, destination, source):
    """Copies a register, packs a vector into one, or unpacks one into a vector."""
    if isinstance(source, list):
        elements = block.read_vector(source, f"b{int(ptx_type[1:]) // len(source)}")
        block.write_vector(destination, elements.view(DTYPES[ptx_type]))
    elif isinstance(destination, list):
        element_dtype = DTYPES[f"b{int(ptx_type[1:]) // len(destination)}"]
        block.write_vector(destination, block.read_vector(source, ptx_type).view(element_dtype))
    else:
        block.write(destination, block.read(source, ptx_type))


@register_instruction(r"shfl\.sync\.(bfly|idx)\.b32", is_collective=True)
def shuffle_lanes(block, mode, destination, source, lane, clamp, member_mask):
    if (clamp, member_mask) != ("31", "-1"):
        raise UnsupportedError("a shuffle covers only part of a warp")
    lane, thread_ids = block.read(lane, "u32") % WARP_SIZE, block.thread_ids
    sources = thread_ids ^ lane if mode == "bfly" else thread_ids - thread_ids % WARP_SIZE + lane
    block.write(destination, block.read(source, "b32")[sources])


@register_instruction(rf"ld\.(global|shared)(?:::cta)?(?:\.v[24])?\.{ANY_TYPE}")
def load_value(block, state_space, ptx_type, destination, address):
    size, threads = len(as_vector(destination)) * DTYPES[ptx_type].itemsize, block.active_threads
    addresses = block.compute_addresses(state_space, address, size, threads)
    data = np.zeros((block.thread_count, size), np.uint8)
    if state_space == "shared":
        data[threads] = block.shared_memory.read(addresses, block.warp_masks[threads])
    else:
        data[threads] = block.global_memory.read(addresses)
    block.write_vector(destination, data.view(DTYPES[ptx_type]))


@register_instruction(rf"st\.(global|shared)(?:::cta)?(?:\.v[24])?\.{ANY_TYPE}")
def store_value(block, state_space, ptx_type, address, source):
    threads = block.active_threads
    data = block.read_vector(source, ptx_type)[threads].view(np.uint8)
    addresses = block.compute_addresses(state_space, address, data.shape[1], threads)
    if state_space == "shared":
        block.shared_memory.write(addresses, block.warp_masks[threads], data)
    else:
        block.global_memory.write(addresses, data)


@register_instruction(r"(?:atom|red)\.global\.gpu\.relaxed\.add(?:\.v[24])?\.f32")
def add_atomically(block, *operands):
    """The previous values, which `atom` returns, are not modelled and are NaN."""
    *destinations, address, source = operands
    addends, threads = block.read_vector(source, "f32"), block.active_threads
    addresses = block.compute_addresses("global", address, 4 * addends.shape[1], threads)
    block.global_memory.add_float32(addresses, addends[threads])
    for destination in destinations:
        block.write_vector(destination, np.full_like(addends, np.nan))


@register_instruction(r"cp\.async\.c[ag]\.shared\.global")
def start_async_copy(block, destination, source, copy_size, source_size=None):
    """Copies `source_size` bytes, and fills the rest of `copy_size` with zeros."""
    threads, source_sizes = block.active_threads, block.read(source_size or copy_size, "u32")
    copy_size = int(copy_size, 0)
    is_read = np.zeros((block.thread_count, copy_size), bool)
    is_read[threads] = np.arange(copy_size) < source_sizes[threads, None]
    data, reading_threads = np.zeros(is_read.shape, np.uint8), is_read[:, 0]
    if reading_threads.any():
        addresses = block.compute_addresses("global", source, copy_size, reading_threads)
        data[is_read] = block.global_memory.read(addresses[is_read[reading_threads]])
    addresses = block.compute_addresses("shared", destination, copy_size, threads)
    block.shared_memory.start_copy(addresses, block.warp_masks[threads], data[threads])
    block.async_groups["cp.async"][-1].append((addresses, block.warp_masks[threads]))


@register_instruction(f"ldmatrix{_MATRIX_SUFFIX}", is_collective=True)
def load_matrices(block, matrix_count, trans_modifier, destination, address):
    matrix_count = int(matrix_count)
    data = block.shared_memory.read(*_locate_matrix_rows(block, matrix_count, address))
    matrices = data.view(np.uint16).reshape(-1, matrix_count, 8, 8)
    words = (matrices.swapaxes(2, 3) if trans_modifier else matrices).copy().view(np.uint32)
    block.write_vector(destination, words.reshape(-1, matrix_count, WARP_SIZE).swapaxes(1, 2))


@register_instruction(f"stmatrix{_MATRIX_SUFFIX}", is_collective=True)
def store_matrices(block, matrix_count, trans_modifier, address, source):
    matrix_count = int(matrix_count)
    words = block.read_vector(source, "b32").reshape(-1, WARP_SIZE, matrix_count)
    matrices = words.swapaxes(1, 2).copy().view(np.uint16).reshape(-1, matrix_count, 8, 8)
    data = (matrices.swapaxes(2, 3) if trans_modifier else matrices).copy().view(np.uint8)
    addresses, warp_masks = _locate_matrix_rows(block, matrix_count, address)
    block.shared_memory.write(addresses, warp_masks, data.reshape(-1, 16))


def _locate_matrix_rows(block, matrix_count, address):
    """Returns the addresses and warp masks of the rows of 8 x 8 matrices. Lane i supplies row i."""
    threads = block.thread_ids % WARP_SIZE < 8 * matrix_count
    return block.compute_addresses("shared", address, 16, threads), block.warp_masks[threads]
