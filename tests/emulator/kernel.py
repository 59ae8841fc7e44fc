"""Parses one PTX entry, and launches a grid of it."""

import re
from typing import NamedTuple

import numpy as np

from tests.emulator.instructions import Handler, find_handler
from tests.emulator.memory import GlobalMemory
from tests.emulator.operands import parse_literal
from tests.emulator.thread_block import ThreadBlock


class Instruction(NamedTuple):
    text: str
    predicate: str | None
    handler: Handler
    arguments: tuple  # The groups of the opcode's pattern, then the operands.


class Kernel:
    """A parsed entry whose parameters are all pointers."""

    def __init__(self, ptx, shared_memory_size):
        ptx = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", ptx, flags=re.M).split(".section")[0]
        header, body = ptx[ptx.index(".entry") :].split("{", 1)
        self.name = re.search(r"\.entry (\w+)", header)[1]
        self.parameter_names = re.findall(r"\.param \.u64 .*?(\w+),?$", header, re.M)
        self.thread_count = int(re.search(r"\.reqntid (\d+)", header)[1])
        self.shared_memory_size = shared_memory_size
        self.instructions, self.labels, self.initial_registers = [], {}, {}
        for statement in re.sub(r"^(\$\w+:)", r"\1;", body, flags=re.M).split(";"):
            if statement := " ".join(statement.lstrip("{} \t\n").split()):
                self._parse_statement(statement)

    def launch(self, block_count, inputs, outputs):
        """Runs a one-dimensional grid. The kernel's parameters are `inputs`, then `outputs`."""
        global_memory = GlobalMemory(inputs, outputs)
        with np.errstate(all="ignore"):
            for block_index in range(block_count):
                ThreadBlock(self, block_index, global_memory).run()

    def _parse_statement(self, text):
        if text.endswith(":"):
            self.labels[text[:-1]] = len(self.instructions)
        elif match := re.fullmatch(r"\.reg \.(pred|b16|b32|b64) (%?\w+)(?:<(\d+)>)?", text):
            ptx_type, name, count = match.groups()
            names = [f"{name}{index}" for index in range(int(count))] if count else [name]
            # All bits are set, so that a read before the first write gives NaN.
            value = parse_literal("-1", ptx_type, self.thread_count)
            self.initial_registers |= dict.fromkeys(names, value)
        else:
            predicate, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
            operands = [
                re.findall(r"[^{},]+", operand) if operand.startswith("{") else operand
                for operand in re.findall(r"\{.*?\}|[^,]+", operands.replace(" ", ""))
            ]
            handler, groups = find_handler(opcode)
            self.instructions.append(Instruction(text, predicate, handler, (*groups, *operands)))
