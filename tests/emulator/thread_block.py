"""The registers and control flow of one thread block."""

import numpy as np

from tests.emulator.errors import KernelError, UnsupportedError
from tests.emulator.memory import SharedMemory
from tests.emulator.operands import DTYPES, WARP_SIZE, as_vector, parse_literal


class ThreadBlock:
    """The state that instruction handlers read and write.

    A mask of threads is a boolean array, or None where it has all threads.
    """

    def __init__(self, kernel, block_index, global_memory):
        self.kernel, self.block_index = kernel, block_index
        self.global_memory = global_memory
        self.shared_memory = SharedMemory(kernel.shared_memory_size)
        self.thread_count = kernel.thread_count
        self.thread_ids = np.arange(self.thread_count, dtype=np.uint32)
        self.warp_masks = (np.uint32(1) << self.thread_ids // WARP_SIZE)[:, None]
        constants = {"%ctaid.x": block_index, "global_smem": 0}
        for index, name in enumerate(kernel.parameter_names):
            constants[f"[{name}]"] = global_memory.get_base_address(index)
        self.registers = kernel.initial_registers | {"%tid.x": self.thread_ids}
        for name, value in constants.items():
            self.registers[name] = np.full(self.thread_count, value, np.uint64)
        # The shared-memory accesses of asynchronous instructions, in commit groups from the oldest.
        # The last group is not yet committed.
        self.async_groups = {"cp.async": [[]], "wgmma": [[]]}
        self.program_counter = 0
        self.scheduled_mask = None  # The threads at `program_counter`.
        self.active_mask = None  # Those of them whose predicate is true.
        self.diverged_masks = {}  # The other threads, by their program counter.

    def run(self):
        while self.program_counter is not None:
            if self.diverged_masks:
                self._schedule_threads()
            instruction = self.kernel.instructions[self.program_counter]
            self.program_counter += 1
            try:
                self._execute(instruction)
            except (KernelError, UnsupportedError) as error:
                error.add_note(f"{self.kernel.name}, block {self.block_index}: {instruction.text}")
                raise

    def _execute(self, instruction):
        self.active_mask = self.scheduled_mask
        if instruction.predicate is not None:
            mask = self.read(instruction.predicate, "pred")
            mask = mask if self.scheduled_mask is None else mask & self.scheduled_mask
            if not mask.any():
                return
            self.active_mask = None if mask.all() else mask
        if self.active_mask is not None and instruction.handler.is_collective:
            raise UnsupportedError("only some threads execute a collective instruction")
        instruction.handler.function(self, *instruction.arguments)

    def jump(self, target):
        """Moves the active threads to the instruction with index `target`."""
        if self.active_mask is None:
            self.program_counter = target
            return
        self._suspend_threads(target, self.active_mask)
        scheduled_mask = True if self.scheduled_mask is None else self.scheduled_mask
        self.scheduled_mask = scheduled_mask & ~self.active_mask

    def _suspend_threads(self, program_counter, mask):
        if mask.any():
            mask = mask | self.diverged_masks.get(program_counter, False)
            self.diverged_masks[program_counter] = mask

    def _schedule_threads(self):
        """Resumes the threads at the lowest program counter. Collective instructions run last."""
        self._suspend_threads(self.program_counter, self.scheduled_mask)
        self.program_counter = min(
            self.diverged_masks,
            key=lambda index: (self.kernel.instructions[index].handler.is_collective, index),
        )
        mask = self.diverged_masks.pop(self.program_counter)
        self.scheduled_mask = mask if self.diverged_masks else None

    @property
    def active_threads(self):
        """An index that selects the active threads."""
        return slice(None) if self.active_mask is None else self.active_mask

    def read(self, operand, ptx_type):
        """Returns the value of a register or a literal in each thread."""
        value, dtype = self.registers.get(operand), DTYPES[ptx_type]
        if value is None:
            if operand.startswith("!"):
                return ~self.read(operand[1:], ptx_type)
            return parse_literal(operand, ptx_type, self.thread_count)
        if value.itemsize != dtype.itemsize:
            value = value.astype(f"u{dtype.itemsize}")
        return value.view(dtype)

    def write(self, register, value):
        """Sets a register in the active threads. Registers share arrays, so none is mutated."""
        if register == "_":
            return
        previous = self.registers[register]
        is_same_size = value.itemsize == previous.itemsize
        value = value.view(previous.dtype) if is_same_size else value.astype(previous.dtype)
        if self.active_mask is not None:
            value = np.where(self.active_mask, value, previous)
        self.registers[register] = value

    def read_vector(self, operand, ptx_type):
        """Returns a vector operand, with shape (thread_count, element_count)."""
        return np.array([self.read(element, ptx_type) for element in as_vector(operand)]).T.copy()

    def write_vector(self, operand, values):
        columns = values.reshape(self.thread_count, -1).T.copy()
        for register, column in zip(as_vector(operand), columns, strict=True):
            self.write(register, column)

    def compute_addresses(self, state_space, operand, size, threads):
        """Returns the address of each byte that `threads` access, with a row for each thread."""
        base, _, offset = operand[1:-1].partition("+")
        ptx_type = "u64" if state_space == "global" else "u32"
        starts = self.read(base, ptx_type) + self.read(offset or "0", ptx_type)
        starts = starts[threads].astype(np.int64)
        if (starts % size).any():
            raise KernelError(f"a {state_space} address is not aligned to {size} bytes")
        return starts[:, None] + np.arange(size)
