"""linen modules that put dropout on another layer's input or weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_flag, describe_value
from jaxdrop._core.rate import Rate, Step
from jaxdrop._flax import call as _layers
from jaxdrop._flax.wrapper import Wrapper, WrapperAdapter, derive_layer_key, route_kwargs
from jaxdrop._variants.dropout import Rescale
from jaxdrop._variants.weights import Select, make_empty_selection_error, select_leaves
from jaxdrop.linen._layer import Stochastic, call, iter_modules


def _get_kwargs_receivers(layer: Any) -> Sequence[Any] | None:
    if isinstance(layer, nn.Sequential):
        return layer.layers[:1]
    return [layer.layer_instance] if isinstance(layer, nn.WeightNorm | nn.SpectralNorm) else None


def _get_constructor_flag(layer: Any) -> Flag | None:
    return getattr(layer, "deterministic", None)


_LINEN = WrapperAdapter(
    _get_kwargs_receivers, has_fixed_flag=lambda layer: _get_constructor_flag(layer) is not None
)


def _iter_training_modules(layers: Any) -> Iterator[nn.Module]:
    """Yields the modules with `deterministic=False`, among these and their attributes."""
    return (layer for layer in iter_modules(layers) if _get_constructor_flag(layer) is False)


def route_call_kwargs(
    wrapper: Any, num_positional: int, **kwargs: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns which of a call's flag, key, rate and step are the wrapper's, and the layer's."""
    name, layer, flag = type(wrapper).__name__, wrapper.layer, kwargs["deterministic"]
    may_evaluate = flag is not None and check_flag(name, flag) is not False
    if may_evaluate and (training_module := next(_iter_training_modules(layer), None)) is not None:
        raise ValueError(
            f"{name}: got deterministic={describe_value(flag)}, but the "
            f"{type(training_module).__name__} inside was made with deterministic=False and would "
            "stay in training. Give both their flags in the constructors, or only on this call."
        )
    wrapper_kwargs, layer_kwargs = route_kwargs(_LINEN, layer, num_positional, kwargs)
    if "rng" in layer_kwargs:
        layer_kwargs["rng"] = derive_layer_key(layer_kwargs["rng"])
    return wrapper_kwargs, layer_kwargs


class InputDropout(Wrapper, nn.Module):
    """Calls `layer(dropout(inputs), ...)`, as a DL4J layer with dropout does.

    Attributes:
        layer: Any module or function.
        dropout: Any jaxdrop layer that takes one array.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.InputDropout(jnp.negative, jaxdrop.linen.Dropout(0.5))
    >>> float(layer.apply({}, jnp.ones(100), deterministic=False, rngs=jax.random.key(0)).min())
    -2.0
    """

    layer: Callable[..., Any]
    dropout: Callable[..., Array]

    def __call__(
        self,
        inputs: ArrayLike,
        *args: Any,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the layer's result. The arguments are shared as `DropConnect` shares them."""
        wrapper_kwargs, layer_kwargs = route_call_kwargs(
            self, 1 + len(args), deterministic=deterministic, rng=rng, rate=rate, step=step
        )
        dropped = self.dropout(inputs, **{n: v for n, v in wrapper_kwargs.items() if v is not None})
        return self.layer(dropped, *args, **kwargs, **layer_kwargs)


class _WeightWrapper(Wrapper, Stochastic):
    spec: ClassVar[_layers.LayerSpec]
    layer: nn.Module
    _: KW_ONLY
    select: Select = None

    def __call__(
        self,
        *args: Any,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Returns what `layer` does with its parameters perturbed.

        Args:
            *args, **kwargs: For `layer`.
            deterministic: True to evaluate. A layer that takes the flag gets it too.
            rng: As for `Dropout`. A layer that takes `rng` gets a key made from it.
            rate, step: As for `Dropout`, unless `layer` has an argument of that name.
            return_mask: True to return `(output, masks)`. The list has a tree for `layer`'s own
                scope, and one for each submodule that was bound elsewhere and handed to it.
        """
        name, results, leaves = type(self).__name__, [], []
        wrapper_kwargs, layer_kwargs = route_call_kwargs(
            self, len(args), deterministic=deterministic, rate=rate, step=step, rng=rng
        )
        del wrapper_kwargs["rng"]

        def perturb(variables: dict[str, Any]) -> dict[str, Any]:
            key = None if rng is None else jax.random.fold_in(rng, len(results))
            params = variables.get("params", {})
            scope_leaves = select_leaves(name, self.select, params)
            leaves.extend(scope_leaves)
            # One scope may have nothing to select, as long as another has.
            has_selected_leaf = any(leaf.is_selected for leaf in scope_leaves)
            result = call(
                self.spec,
                self,
                (params if has_selected_leaf else {},),
                rng=key,
                return_mask=True,
                **wrapper_kwargs,
            )
            results.append(
                result
                if has_selected_leaf
                else type(result)(params, jax.tree.map(lambda _: None, params))
            )
            return {"params": results[-1].output}

        def run(layer: Any) -> Any:
            return layer(*args, **kwargs, **layer_kwargs)

        if self.is_initializing():  # The parameters do not exist yet.
            perturb({})
            output = run(self.layer)
        else:
            output = nn.map_variables(run, "params", perturb)(self.layer)
            if not any(leaf.is_selected for leaf in leaves):
                raise make_empty_selection_error(name, leaves)
        return type(results[0])(output, [each[1] for each in results]) if return_mask else output


class DropConnect(_WeightWrapper):
    """`layer`, with `jaxdrop.drop_connect` on its parameters.

    Attributes:
        layer: Any module with parameters.
        rate: The probability of dropping a weight, or a schedule.
        select: Which parameters, as for `jaxdrop.drop_connect`. By default, no bias or norm.
        rescale, deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> dense = nn.Dense(8, kernel_init=nn.initializers.ones)
    >>> layer, key = jaxdrop.linen.DropConnect(dense, 0.5, deterministic=False), jax.random.key(0)
    >>> jnp.unique(layer.apply(layer.init(key, jnp.eye(8)), jnp.eye(8), rngs=key)).tolist()
    [0.0, 2.0]
    """

    spec = _layers.DROP_CONNECT
    rate: Rate
    _: KW_ONLY
    rescale: Rescale = "train"


class WeightNoise(_WeightWrapper):
    """`layer`, with `jaxdrop.weight_noise` on its parameters.

    Attributes:
        layer, select: As for `DropConnect`.
        stddev: The standard deviation, or a schedule. On a call, `rate=` replaces it.
        additive: False to multiply by the noise, whose mean is then 1.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> dense, x = nn.Dense(99, kernel_init=nn.initializers.ones), jnp.eye(99)
    >>> layer, key = jaxdrop.linen.WeightNoise(dense, 0.5, deterministic=False), jax.random.key(0)
    >>> round(float(layer.apply(layer.init(key, x), x, rngs=key).std()), 1)
    0.5
    """

    spec = _layers.WEIGHT_NOISE
    stddev: Rate
    _: KW_ONLY
    additive: bool = True
