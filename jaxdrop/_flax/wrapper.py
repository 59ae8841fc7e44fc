"""Routes the keyword arguments of a call between a wrapper and its layer."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax import Array

from jaxdrop._flax.call import LayerSpec

_LAYER_KEY_INDEX = np.uint32(2**32 - 1)  # Wrappers fold in small numbers for their own draws.


class Wrapper:
    """A module that puts dropout around its `layer`."""

    @property
    def num_feature_axes(self) -> NoReturn:
        """Raises: an RNN reads this from its cell, and a wrapper would draw at each time step."""
        name = type(self).__name__
        raise TypeError(
            f"{name}: a wrapper is not a recurrent cell. Wrap the whole RNN, as in "
            f"{name}(RNN(cell), ...), or use DropoutCell."
        )


class WrapperAdapter(NamedTuple):
    """What differs between linen and nnx."""

    # For one of Flax's containers, the layers that get its `**kwargs`; and otherwise None.
    get_kwargs_receivers: Callable[[Any], Sequence[Any] | None]
    has_fixed_flag: Callable[[Any], bool]


class _KwargOwner(enum.IntEnum):
    NONE = 0
    SHARED = 1  # The wrapper and the layer both get the argument.
    LAYER = 2  # It means something else to the layer, which alone gets it.


def route_kwargs(
    adapter: WrapperAdapter, layer: Any, num_positional: int, kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns which of a call's flag, key, rate and step are the wrapper's, and the layer's."""
    wrapper_kwargs, layer_kwargs = {}, {}
    for name, value in kwargs.items():
        owner = (
            _KwargOwner.NONE
            if value is None
            else _get_kwarg_owner(adapter, layer, num_positional, name)
        )
        wrapper_kwargs[name] = None if owner is _KwargOwner.LAYER else value
        if owner is not _KwargOwner.NONE:
            layer_kwargs[name] = value
    return wrapper_kwargs, layer_kwargs


def derive_layer_key(key: Array) -> Array:
    """Returns a key whose masks are independent of those that the wrapper draws with `key`."""
    return jax.random.fold_in(key, _LAYER_KEY_INDEX)


def _get_kwarg_owner(
    adapter: WrapperAdapter, layer: Any, num_positional: int, name: str
) -> _KwargOwner:
    if name == "deterministic" and adapter.has_fixed_flag(layer):
        return _KwargOwner.NONE
    try:
        parameters = list(inspect.signature(layer).parameters.values())
    except ValueError:  # A function written in C.
        return _KwargOwner.NONE
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if name in positional[:num_positional]:
        return _KwargOwner.NONE
    is_named = any(
        p.name == name and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters
    )
    # Nested jaxdrop layers share one step, but each has a rate of its own.
    jaxdrop_owner = _KwargOwner.SHARED if is_named and name != "rate" else _KwargOwner.NONE
    if isinstance(layer, Wrapper):
        return max(
            jaxdrop_owner, _get_kwarg_owner(adapter, vars(layer)["layer"], num_positional, name)
        )
    if isinstance(getattr(layer, "spec", None), LayerSpec):
        return jaxdrop_owner
    if is_named:
        return _KwargOwner.LAYER if name in ("rate", "step") else _KwargOwner.SHARED
    if (receivers := adapter.get_kwargs_receivers(layer)) is not None:
        owners = (_get_kwarg_owner(adapter, each, num_positional, name) for each in receivers)
        return max(owners, default=_KwargOwner.NONE)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return (
        _KwargOwner.SHARED if takes_any and name in ("deterministic", "step") else _KwargOwner.NONE
    )
