"""Global and shared memory, with their checks.

`addresses` is always an array of byte addresses, with a row for each access.
"""

import numpy as np

from tests.emulator.errors import KernelError

_BUFFER_SHIFT = 40  # Buffer n starts at (n + 1) << 40, so that no overrun reaches the next one.


class GlobalMemory:
    """The buffers of one launch. The kernel may write only to `outputs`, which change in place."""

    def __init__(self, inputs, outputs):
        self.buffers = [np.frombuffer(x.tobytes(), np.uint8) for x in inputs]  # Read-only.
        self.buffers += [np.reshape(x, -1, copy=False).view(np.uint8) for x in outputs]

    def get_base_address(self, index):
        """Returns the value of a parameter. Triton appends scratch pointers, which are null."""
        return (index + 1) << _BUFFER_SHIFT if index < len(self.buffers) else 0

    def read(self, addresses):
        buffer, offsets = self._resolve(addresses)
        return buffer[offsets]

    def write(self, addresses, data):
        buffer, offsets = self._resolve(addresses, is_write=True)
        buffer[offsets] = data

    def add_float32(self, addresses, addends):
        buffer, offsets = self._resolve(addresses, is_write=True)
        np.add.at(buffer.view(np.float32), offsets[:, ::4] // 4, addends)

    def _resolve(self, addresses, is_write=False):
        """Returns the buffer that contains all `addresses`, and their offsets in it."""
        index = (int(addresses.min()) >> _BUFFER_SHIFT) - 1
        offsets = addresses - ((index + 1) << _BUFFER_SHIFT)
        if not 0 <= index < len(self.buffers) or offsets.max() >= self.buffers[index].size:
            raise KernelError(f"global address {addresses.max():#x} is out of bounds")
        if is_write and not self.buffers[index].flags.writeable:
            raise KernelError(f"write to input {index}")
        return self.buffers[index], offsets


class SharedMemory:
    """The shared memory of one block, with a race detector.

    For each byte, `readers` and `writers` are bitmasks of the warps that have accessed it since the
    last barrier. `warp_masks` is a column with such a bitmask for each row of `addresses`.
    """

    def __init__(self, size):
        self.data = np.full(size, 0xFF, np.uint8)  # NaN in every floating-point type.
        self.readers, self.writers = np.zeros((2, size), np.uint32)
        self.is_copy_pending = np.zeros(size, bool)

    def read(self, addresses, warp_masks):
        self._check_access(addresses)
        writers = self.writers[addresses]
        if ((writers != 0) & (writers & warp_masks != warp_masks)).any():
            raise KernelError("race: read after another warp's write, with no barrier")
        self.record_reads(addresses, warp_masks)
        return self.data[addresses]

    def write(self, addresses, warp_masks, data):
        """Warps may write to one address if they write the same value.

        Within a warp the last lane wins: Triton has all lanes store a sum, with different rounding.
        """
        self._check_access(addresses)
        if (self.readers[addresses] & ~warp_masks).any():
            raise KernelError("race: write after another warp's read, with no barrier")
        for warp_mask, rows in _group_by_warp(warp_masks):
            targets = addresses[rows]
            previous, self.data[targets] = self.data[targets], data[rows]
            has_other_writer = self.writers[targets] & ~warp_mask != 0
            if (has_other_writer & (self.data[targets] != previous)).any():
                raise KernelError("race: two warps write different values to one address")
            self.writers[targets] |= warp_mask

    def start_copy(self, addresses, warp_masks, data):
        self.write(addresses, warp_masks, data)
        self.is_copy_pending[addresses] = True

    def finish_copy(self, addresses, warp_masks):
        """The issuing warps may now read the data. Others still need a barrier."""
        self.is_copy_pending[addresses] = False
        for warp_mask, rows in _group_by_warp(warp_masks):
            self.writers[addresses[rows]] |= warp_mask

    def record_reads(self, addresses, warp_masks):
        for warp_mask, rows in _group_by_warp(warp_masks):
            self.readers[addresses[rows]] |= warp_mask

    def clear_accesses(self):
        self.readers[:] = self.writers[:] = 0

    def _check_access(self, addresses):
        if addresses.max() >= self.data.size:
            raise KernelError(f"shared address {addresses.max()} is out of bounds")
        if self.is_copy_pending[addresses].any():
            raise KernelError("race: access to the destination of a pending cp.async")


def _group_by_warp(warp_masks):
    """Returns each distinct bitmask, with a boolean index of its rows."""
    return [(warp_mask, warp_masks.ravel() == warp_mask) for warp_mask in np.unique(warp_masks)]
