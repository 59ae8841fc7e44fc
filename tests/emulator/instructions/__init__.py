"""The modelled instructions. Importing a module registers its handlers."""

from tests.emulator.instructions import arithmetic, control, data_movement, tensor_core
from tests.emulator.instructions.registry import Handler, find_handler

__all__ = ["Handler", "arithmetic", "control", "data_movement", "find_handler", "tensor_core"]
