"""nnx modules that put dropout on another layer's input or weights."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

from flax import nnx
from flax.nnx.traversals import flatten_mapping, unflatten_mapping
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_flag
from jaxdrop._core.rate import Rate, Step
from jaxdrop._flax import call as _layers
from jaxdrop._flax.wrapper import Wrapper, WrapperAdapter, derive_layer_key, route_kwargs
from jaxdrop._variants.dropout import Rescale
from jaxdrop._variants.weights import Select, make_empty_selection_error
from jaxdrop.nnx._graph import check_layer, copy_module, get_leaves, propagate_state_updates
from jaxdrop.nnx._layer import Layer, RngSource

# A `Sequential` that names `rngs` gives other keywords to its first layer; a newer one, to all.
_SEQUENTIAL_ROUTES_TO_FIRST_LAYER = "rngs" in inspect.signature(nnx.Sequential.__call__).parameters


def _get_kwargs_receivers(layer: Any) -> Sequence[Any] | None:
    if isinstance(layer, nnx.Sequential):
        return list(layer.layers)[: 1 if _SEQUENTIAL_ROUTES_TO_FIRST_LAYER else None]
    if isinstance(layer, nnx.WeightNorm):
        return [layer.layer_instance]
    if isinstance(layer, nnx.LoRA):
        return [] if layer.base_module is None else [layer.base_module]
    return None


_NNX = WrapperAdapter(_get_kwargs_receivers, has_fixed_flag=lambda layer: False)


def route_call_kwargs(
    layer: Any, num_positional: int, **kwargs: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns which of a call's flag, key, rate and step are the wrapper's, and the layer's."""
    wrapper_kwargs, layer_kwargs = route_kwargs(_NNX, layer, num_positional, kwargs)
    if not isinstance(layer_kwargs.get("rngs"), RngSource | None):
        layer_kwargs["rngs"] = nnx.Rngs(derive_layer_key(layer_kwargs["rngs"]))
    return wrapper_kwargs, layer_kwargs


def _find_modules_in_other_mode(layer: Any, flag: Flag | None) -> list[nnx.Module]:
    """Returns the modules in `layer` whose mode differs from a flag that `layer` cannot take."""
    if flag is None or not isinstance(layer, nnx.Module):
        return []
    if "deterministic" in inspect.signature(layer).parameters:  # pyright: ignore[reportArgumentType]
        return []
    modules = (module for _, module in nnx.iter_modules(layer))
    return [module for module in modules if vars(module).get("deterministic", flag) is not flag]


def set_mode(copy: Any, flag: Flag | None) -> None:
    """Puts a copy of a layer in the mode of a flag that its call cannot take."""
    for module in _find_modules_in_other_mode(copy, flag):
        vars(module)["deterministic"] = flag  # `setattr` would refuse a traced flag.


def _call_copy(copy: Any, layer: Any, flag: Flag | None, args: Any, kwargs: Any) -> Any:
    """Calls a copy instead of `layer`, in the mode that the flag gives."""
    set_mode(copy, flag)
    with propagate_state_updates(copy, layer):
        return copy(*args, **kwargs)


class InputDropout(Wrapper, nnx.Module):
    """Calls `layer(dropout(inputs), ...)`, as a DL4J layer with dropout does.

    Args:
        layer: Any module, or a function that holds none.
        dropout: Any jaxdrop layer that takes one array.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.InputDropout(jnp.negative, jaxdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    >>> float(layer(jnp.ones(100)).min())
    -2.0
    """

    def __init__(self, layer: Callable[..., Any], dropout: Callable[..., Array]) -> None:
        self.layer = check_layer("InputDropout", layer)
        self.dropout = dropout

    def __call__(
        self,
        inputs: ArrayLike,
        *args: Any,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the layer's result. The arguments are shared as `DropConnect` shares them."""
        flag = None if deterministic is None else check_flag("InputDropout", deterministic)
        wrapper_kwargs, layer_kwargs = route_call_kwargs(
            self.layer, 1 + len(args), deterministic=flag, rngs=rngs, rate=rate, step=step
        )
        dropped = self.dropout(inputs, **{n: v for n, v in wrapper_kwargs.items() if v is not None})
        if not _find_modules_in_other_mode(self.layer, flag):
            return self.layer(dropped, *args, **kwargs, **layer_kwargs)
        layer = cast(nnx.Module, self.layer)
        copy = copy_module("InputDropout", layer)
        return _call_copy(copy, layer, flag, (dropped, *args), kwargs | layer_kwargs)


class _WeightWrapper(Wrapper, Layer):
    layer: nnx.Module

    def __call__(
        self,
        *args: Any,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Returns what `layer` does with its parameters perturbed.

        Args:
            *args, **kwargs: For `layer`.
            deterministic: True to evaluate, here and inside `layer`.
            rngs: As for `Dropout`. A layer that takes `rngs` gets it too.
            rate, step: As for `Dropout`, unless `layer` has an argument of that name.
            return_mask: True to return `(output, mask)`, with a tree like the parameters.
        """
        name = type(self).__name__
        flag = None if deterministic is None else check_flag(name, deterministic)
        wrapper_kwargs, layer_kwargs = route_call_kwargs(
            self.layer, len(args), deterministic=flag, rngs=rngs, rate=rate, step=step
        )
        params = {p: x for p, x in get_leaves(self.layer).items() if isinstance(x, nnx.Param)}
        if not params:
            raise make_empty_selection_error(name, [])
        values = unflatten_mapping({path: param.get_value() for path, param in params.items()})
        result = self._call((values,), return_mask=True, **wrapper_kwargs)
        outputs = flatten_mapping(result.output, is_leaf=lambda path, _: path in params)
        perturbed = {path: param.replace(outputs[path]) for path, param in params.items()}
        copy = copy_module(name, self.layer, perturbed)
        output = _call_copy(copy, self.layer, flag, args, kwargs | layer_kwargs)
        return result._replace(output=output) if return_mask else output


class DropConnect(_WeightWrapper):
    """`layer`, with `jaxdrop.drop_connect` on its parameters.

    Args:
        layer: Any module with parameters.
        rate: The probability of dropping a weight, or a schedule.
        select: Which parameters, as for `jaxdrop.drop_connect`. By default, no bias or norm.
        rescale, deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> linear = nnx.Linear(8, 8, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> jnp.unique(jaxdrop.nnx.DropConnect(linear, 0.5, rngs=nnx.Rngs(0))(jnp.eye(8))).tolist()
    [0.0, 2.0]
    """

    spec = _layers.DROP_CONNECT

    def __init__(
        self,
        layer: nnx.Module,
        rate: Rate,
        *,
        select: Select = None,
        rescale: Rescale = "train",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"select": select, "rescale": rescale}
        super().__init__(rate, options, deterministic, rng_collection, rngs)
        self.layer = layer


class WeightNoise(_WeightWrapper):
    """`layer`, with `jaxdrop.weight_noise` on its parameters.

    Args:
        layer, select: As for `DropConnect`.
        stddev: The standard deviation, or a schedule. On a call, `rate=` replaces it.
        additive: False to multiply by the noise, whose mean is then 1.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> linear = nnx.Linear(99, 99, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> layer = jaxdrop.nnx.WeightNoise(linear, 0.5, rngs=nnx.Rngs(0))
    >>> round(float(layer(jnp.eye(99)).std()), 1)
    0.5
    """

    spec = _layers.WEIGHT_NOISE

    def __init__(
        self,
        layer: nnx.Module,
        stddev: Rate,
        *,
        select: Select = None,
        additive: bool = True,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"select": select, "additive": additive}
        super().__init__(stddev, options, deterministic, rng_collection, rngs)
        self.layer = layer
