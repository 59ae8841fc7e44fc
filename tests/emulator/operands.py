"""PTX's types and literals."""

import functools
import re

import ml_dtypes
import numpy as np

from tests.emulator.errors import UnsupportedError

WARP_SIZE = 32
DTYPES = {
    f"{ptx_prefix}{bit_count}": np.dtype(f"{numpy_prefix}{bit_count // 8}")
    for ptx_prefix, numpy_prefix in {"b": "u", "u": "u", "s": "i"}.items()
    for bit_count in (8, 16, 32, 64)
} | {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "pred": np.dtype(bool),
}


@functools.cache
def parse_literal(text, ptx_type, thread_count):
    """Returns an immediate operand, repeated for each thread."""
    if not re.fullmatch(r"-?\d+U?|0[xf][0-9a-fA-F]+U?", text):
        raise UnsupportedError(f"unknown operand {text}")
    value = int(text[2:], 16) if text.startswith("0f") else int(text.rstrip("U"), 0)
    bits, dtype = np.full(thread_count, value % 2**64, np.uint64), DTYPES[ptx_type]
    return bits != 0 if ptx_type == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)


def as_vector(operand):
    """Returns the elements of a vector operand. A scalar operand is a vector of length 1."""
    return [operand] if isinstance(operand, str) else operand
