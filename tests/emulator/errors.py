"""The emulator's exceptions."""


class UnsupportedError(Exception):
    """The PTX uses a feature that the emulator does not model."""


class KernelError(Exception):
    """The PTX does something that is an error on a GPU, or has an undefined result there."""
