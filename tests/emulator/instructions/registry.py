"""The table from opcode patterns to the functions that execute them."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from tests.emulator.errors import UnsupportedError

# Groups for opcode patterns.
INTEGER_TYPE = r"([bus](?:16|32|64))"
ANY_TYPE = r"([bus](?:8|16|32|64)|f32|pred)"


class Handler(NamedTuple):
    function: Callable  # It takes the thread block, the pattern's groups, and the operands.
    is_collective: bool  # Whether all threads of the block must execute it together.


_HANDLERS = {}


def register_instruction(pattern, is_collective=False):
    """Returns a decorator that registers a handler for the opcodes that match all of `pattern`."""

    def register_function(function):
        _HANDLERS[pattern] = Handler(function, is_collective)
        return function

    return register_function


@functools.cache
def find_handler(opcode):
    """Returns the handler of an opcode with its modifiers, and the groups of its pattern."""
    for pattern, handler in _HANDLERS.items():
        if match := re.fullmatch(pattern, opcode):
            return handler, match.groups()
    raise UnsupportedError(f"unknown instruction {opcode}")
