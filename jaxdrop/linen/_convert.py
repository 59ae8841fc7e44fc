"""Converts a linen model that uses Flax's layers, by intercepting its layers' calls."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from flax import linen as nn
from flax.core import FrozenDict

from jaxdrop._core.arguments import describe_value
from jaxdrop._flax import call as _layers
from jaxdrop._flax.conversion import get_replacement_attention
from jaxdrop.linen._attention import attention_fn
from jaxdrop.linen._intercept import enable_interceptor, is_interceptor_active, override_attributes
from jaxdrop.linen._layer import call

Model = TypeVar("Model", bound=nn.Module)

_FLAX_DROPOUT = inspect.unwrap(nn.Dropout.__call__)
_ORIGINAL = "_jaxdrop_original"


def convert(module: Model) -> Model:
    """Returns a module that runs jaxdrop for each `nn.Dropout` and stock attention function in it.

    It has the same variables, so checkpoints and optimisers carry over. `conversion_report` lists
    what is replaced and what is left.

    Args:
        module: Any linen module, bound or not. It is not modified.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> key, x = jax.random.key(0), jnp.ones(100)
    >>> output = jaxdrop.linen.convert(nn.Dropout(0.5)).apply({}, x, False, key)
    >>> bool((output == jaxdrop.dropout(key, x, 0.5).output).all())
    True
    """
    check_module("convert", module)
    if _ORIGINAL in vars(type(module)):
        return module
    converted: Any = _copy_as_class(module, _make_converted_class(type(module)))
    if module.scope is not None:
        # A bound module sets itself up once, on first use. So the copy is only a proxy for it.
        vars(converted)[_ORIGINAL] = module
    return converted


def check_module(name: str, module: Any) -> None:
    """Raises unless `module` is an instance of a linen module."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{name}: module must be a linen module, got {describe_value(module)}. "
            f"Pass an instance; for an nnx model, use jaxdrop.nnx.{name}, and for any other, "
            "jaxdrop.accelerate."
        )


def is_flax_dropout(context: Any) -> bool:
    """Returns whether an intercepted method is the call of Flax's own `Dropout`."""
    return inspect.unwrap(context.orig_method.func) is _FLAX_DROPOUT


def get_jaxdrop_attention(layer: nn.Module) -> Callable[..., Any] | None:
    """Returns what replaces a layer's attention function, if that is Flax's own."""
    function = vars(layer).get("attention_fn")
    return get_replacement_attention(function, nn.dot_product_attention, attention_fn)


def intercept_flax_layers(next_call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """The interceptor that runs jaxdrop in place of Flax."""
    layer = context.module
    if is_flax_dropout(context):
        arguments = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments
        return call(_layers.DROPOUT, layer, (arguments.pop("inputs"),), **arguments)
    if context.method_name != "setup" and (replacement := get_jaxdrop_attention(layer)):
        with override_attributes(layer, attention_fn=replacement):
            return next_call(*args, **kwargs)
    return next_call(*args, **kwargs)


def _copy_as_class(module: nn.Module, cls: type[Model]) -> Model:
    """Returns a shallow copy of another class."""
    copy = object.__new__(cls)
    vars(copy).update(vars(module))
    return copy


def _get_original(module: nn.Module) -> nn.Module:
    """Returns the bound module that a converted one is a proxy for, or else the module itself."""
    return object.__getattribute__(module, "__dict__").get(_ORIGINAL, module)


def _convert_bound_modules(value: Any) -> Any:
    """Converts the bound submodules in a value that leaves the model, where nothing intercepts."""
    if is_interceptor_active(intercept_flax_layers):
        return value
    if isinstance(value, nn.Module):
        return value if value.scope is None else convert(value)
    if type(value) in (tuple, list):
        items = list(map(_convert_bound_modules, value))
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if type(value) in (dict, FrozenDict):
        old = list(value.values())
        new = _convert_bound_modules(old)
        return value if new is old else type(value)(zip(value, new, strict=True))
    return value


def _wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @nn.nowrap
    @functools.wraps(method)
    def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with enable_interceptor(intercept_flax_layers):
            result = method(_get_original(module), *args, **kwargs)
        return _convert_bound_modules(result)

    return wrapper


def _wrap_attribute_lookup(
    lookup: Callable[[Any, str], Any], runs_setup: bool
) -> Callable[..., Any]:
    @nn.nowrap
    def wrapper(module: nn.Module, name: str) -> Any:
        original = _get_original(module)
        if not runs_setup and name not in object.__getattribute__(original, "__dict__"):
            return lookup(module, name)
        return _convert_bound_modules(lookup(original, name))

    return wrapper


@functools.cache
def _make_converted_class(cls: type[Model]) -> type[Model]:
    """Returns a subclass of the same name, whose methods and attribute lookups are intercepted."""
    declared_names = {
        name for base in cls.__mro__ if base not in nn.Module.__mro__ for name in vars(base)
    }
    names = {name for name in declared_names if not hasattr(nn.Module, name)} - {
        *cls.__dataclass_fields__
    }
    names |= {"__call__", "apply", "init_with_output"}
    methods = {name: inspect.getattr_static(cls, name, None) for name in names}
    members = {
        **{name: _wrap_method(m) for name, m in methods.items() if inspect.isfunction(m)},
        # As a dataclass, the subclass would otherwise get new ones.
        **{name: getattr(cls, name) for name in ("__init__", "__eq__", "__hash__", "__module__")},
        "__getattribute__": _wrap_attribute_lookup(cls.__getattribute__, runs_setup=False),
        "__getattr__": _wrap_attribute_lookup(cls.__getattr__, runs_setup=True),
        "__reduce__": nn.nowrap(
            lambda self: (convert, (_copy_as_class(self, cls),))
        ),  # For pickle.
        _ORIGINAL: None,
    }
    return type(cls.__name__, (cls,), members)  # pyright: ignore[reportReturnType]
