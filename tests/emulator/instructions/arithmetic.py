"""Arithmetic, comparisons and conversions."""

import operator

import numpy as np

from tests.emulator.errors import UnsupportedError
from tests.emulator.instructions.registry import ANY_TYPE, INTEGER_TYPE, register_instruction
from tests.emulator.operands import DTYPES

_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_COMMON = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
}
_INTEGER = {
    **_COMMON,
    **_BITWISE,
    "mul.lo": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # Rounds towards zero.
}
_FLOAT = {
    **_COMMON,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
}


@register_instruction(rf"({'|'.join(_INTEGER)})\.{INTEGER_TYPE}")
@register_instruction(rf"({'|'.join(_BITWISE)})\.(pred)")
def compute_integer(block, name, ptx_type, destination, *sources):
    block.write(destination, _INTEGER[name](*[block.read(x, ptx_type) for x in sources]))


@register_instruction(rf"({'|'.join(_FLOAT)})(?:\.rn|\.approx|\.full)?(\.ftz)?\.f32")
def compute_float(block, name, ftz_modifier, destination, *sources):
    values = [block.read(source, "f32") for source in sources]
    if ftz_modifier:
        block.write(destination, _flush_subnormals(_FLOAT[name](*map(_flush_subnormals, values))))
    else:
        block.write(destination, _FLOAT[name](*values))


def _flush_subnormals(x):
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


@register_instruction(r"(?:mul|mad)\.(wide|hi)\.([us])(16|32)")
def multiply_double_width(block, mode, sign, bit_count, destination, a, b, addend="0"):
    source_type, result_type = f"{sign}{bit_count}", f"{sign}{2 * int(bit_count)}"
    product = block.read(a, source_type).astype(DTYPES[result_type]) * block.read(b, source_type)
    if mode == "hi":
        product, result_type = (product >> int(bit_count)).astype(DTYPES[source_type]), source_type
    block.write(destination, product + block.read(addend, result_type))


@register_instruction(rf"sh([lr])\.{INTEGER_TYPE}")
def shift_bits(block, direction, ptx_type, destination, source, amount):
    """As in PTX, NumPy shifts every bit out where the amount exceeds the width."""
    value = block.read(source, ptx_type)
    amount = np.minimum(block.read(amount, "u32"), 64).astype(value.dtype)
    block.write(destination, value << amount if direction == "l" else value >> amount)


@register_instruction(r"bfe\.([us](?:32|64))")
def extract_bit_field(block, ptx_type, destination, source, start, length):
    value, start, length = (block.read(x, ptx_type) for x in (source, start, length))
    width = 8 * value.itemsize
    if (start + length > width).any() or (length <= 0).any():
        raise UnsupportedError("a bit field is empty or exceeds its register")
    block.write(destination, value << (width - start - length) >> (width - length))


@register_instruction(r"prmt\.b32")
def permute_bytes(block, destination, a, b, selector):
    nibbles = block.read(selector, "u32")[:, None] >> np.arange(0, 16, 4)
    selected = np.take_along_axis(block.read_vector([a, b], "b32").view(np.int8), nibbles & 7, 1)
    block.write_vector(destination, np.where(nibbles & 8, selected >> 7, selected).view(np.uint32))


@register_instruction(rf"setp\.(eq|ne|lt|le|gt|ge)(u?)\.{ANY_TYPE}")
def set_predicate(block, comparison, unordered_suffix, ptx_type, destination, a, b):
    a, b = block.read(a, ptx_type), block.read(b, ptx_type)
    result = getattr(operator, comparison)(a, b)
    if ptx_type == "f32":
        result = np.where(np.isnan(a) | np.isnan(b), bool(unordered_suffix), result)
    block.write(destination, result)


@register_instruction(rf"selp\.{ANY_TYPE}")
def select_value(block, ptx_type, destination, if_true, if_false, predicate):
    choices = block.read(if_true, ptx_type), block.read(if_false, ptx_type)
    block.write(destination, np.where(block.read(predicate, "pred"), *choices))


@register_instruction(r"cvt\.([us]\d+)\.([us]\d+)")
@register_instruction(r"cvt\.(f32)\.(b?f16)")
@register_instruction(r"cvt\.rn\.(f32|b?f16)\.(f32|[us]32)")
def convert_value(block, result_type, source_type, destination, source):
    block.write(destination, block.read(source, source_type).astype(DTYPES[result_type]))


@register_instruction(r"cvt\.rn\.(b?f16)x2\.f32")
def convert_pair(block, result_type, destination, high, low):
    pair = block.read_vector([low, high], "f32").astype(DTYPES[result_type])
    block.write_vector(destination, pair.view(np.uint32))
