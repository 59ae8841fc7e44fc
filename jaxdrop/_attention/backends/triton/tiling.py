"""The block sizes and launch options of the Triton kernels."""

from typing import NamedTuple

from jaxdrop._attention.backends import device
from jaxdrop._attention.problem import Operands, Settings, get_used_options

KERNELS = ("forward", "query_gradient", "key_value_gradient")


class Tiling(NamedTuple):
    """Outer and inner are `block_m` (queries) and `block_n` (keys), swapped for dK/dV."""

    block_outer: int  # The rows of the block that a program writes.
    block_inner: int  # The rows that it loads in each loop iteration.
    num_warps: int
    num_stages: int  # The depth of the software pipeline.
    max_registers: int | None = None  # The limit for each thread.


# The fastest tiling of each kernel on an H100, keyed by (itemsize, bytes in a row of q).
_HOPPER_CONFIGS = {
    (2, 128): (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2)),
    (2, 256): (Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
    (2, 512): (Tiling(128, 64, 8, 2), Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 2)),
    (4, 256): (Tiling(128, 32, 8, 2),) * 3,
    (4, 512): (Tiling(32, 64, 4, 2),) * 3,
}
# These fit, with a bias, in the 99 KiB of shared memory that the smallest Ampere GPU has.
_DEFAULT_CONFIGS = {
    128: Tiling(64, 64, 4, 2),
    256: Tiling(64, 32, 4, 2),
    512: Tiling(32, 16, 4, 2),
    1024: Tiling(16, 16, 4, 1),
}
_HIGH_REGISTER_PRESSURE_OPTIONS = {"mask", "segment_ids", "prefix_lengths", "query_offset"}


def split_head_dim(head_dim: int) -> tuple[int, int]:
    """Returns (block_d, block_d_tail): powers of 2 from 16, or a tail of 0, to cover `head_dim`."""
    padded_dim = max(16, 1 << (head_dim - 1).bit_length())
    tail = max(16, 1 << (head_dim - padded_dim // 2 - 1).bit_length())
    return (padded_dim // 2, tail) if tail < padded_dim // 2 else (padded_dim, 0)


def choose_tiling(kernel: str, settings: Settings, operands: Operands) -> Tiling:
    itemsize = operands.q.dtype.itemsize
    row_bytes = sum(split_head_dim(max(operands.q.shape[3], operands.v.shape[3]))) * itemsize
    size = min(size for size in _DEFAULT_CONFIGS if size >= row_bytes)
    is_hopper = device.get_compute_capability() == 9
    if not is_hopper or operands.has_bias or (itemsize, size) not in _HOPPER_CONFIGS:
        return _DEFAULT_CONFIGS[size]
    tiling = _HOPPER_CONFIGS[itemsize, size][KERNELS.index(kernel)]
    has_cap = settings.logits_soft_cap is not None
    if has_cap and (kernel, itemsize, size) == ("key_value_gradient", 2, 256):
        return tiling._replace(block_inner=32)  # The cap's derivative is one more live tile.
    needs_limit = has_cap or get_used_options(settings, operands) & _HIGH_REGISTER_PRESSURE_OPTIONS
    if needs_limit and (kernel, itemsize, size) == ("query_gradient", 2, 128):
        return tiling._replace(max_registers=168)  # With more, an SM runs 2 programs, not 3.
    return tiling
