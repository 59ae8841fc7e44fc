"""Changes what a linen model's layers do, for the duration of a call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import linen as nn

# (next_call, args, kwargs, context) -> result, as `nn.intercept_methods` takes it.
Interceptor = Callable[..., Any]

# The active interceptors. As part of jit's cache key, it makes an `nn.jit` trace again for them.
_active_interceptors = jax.make_user_context(default_value=())


def is_interceptor_active(interceptor: Interceptor) -> bool:
    """Returns whether the caller is inside `enable_interceptor(interceptor)`."""
    return interceptor in _active_interceptors.value


@contextlib.contextmanager
def enable_interceptor(interceptor: Interceptor) -> Iterator[None]:
    """`nn.intercept_methods`, once only, and also inside an `nn.jit` that was traced before."""
    if is_interceptor_active(interceptor):
        yield
        return
    with (
        _active_interceptors((*_active_interceptors.value, interceptor)),
        nn.intercept_methods(interceptor),
    ):
        yield


@contextlib.contextmanager
def override_attributes(layer: nn.Module, **attributes: Any) -> Iterator[None]:
    """Overrides attributes or methods of a frozen module inside the block."""
    instance_dict = vars(layer)
    original_values = {name: instance_dict[name] for name in attributes if name in instance_dict}
    instance_dict.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del instance_dict[name]
        instance_dict.update(original_values)
