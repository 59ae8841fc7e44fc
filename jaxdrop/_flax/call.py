"""What the linen and nnx modules share: calling a function with a module's options."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from jax import Array

from jaxdrop._core.arguments import Flag, check_flag
from jaxdrop._core.learned_rate import clamp_learned_rate
from jaxdrop._core.rate import Rate, is_zero, resolve_rate
from jaxdrop._core.schedule import is_schedule
from jaxdrop._variants.alpha import AlphaVariant, alpha_dropout
from jaxdrop._variants.base import VariantSpec
from jaxdrop._variants.concrete import ConcreteVariant, concrete_dropout
from jaxdrop._variants.depth.api import stochastic_depth
from jaxdrop._variants.drop_block import DropBlockVariant
from jaxdrop._variants.dropout import DropoutVariant, dropout
from jaxdrop._variants.gaussian import (
    GaussianDropoutVariant,
    GaussianNoiseVariant,
    gaussian_dropout,
    gaussian_noise,
)
from jaxdrop._variants.structured import drop_block, drop_path, spatial_dropout
from jaxdrop._variants.tokens import TokenDropoutSpec, token_dropout
from jaxdrop._variants.weights import drop_connect, weight_noise
from jaxdrop._variants.words import WordDropoutSpec, word_dropout
from jaxdrop._variants.zoneout import ZoneoutVariant, zoneout

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """A module's function, and the class that holds that function's rules."""

    function: Callable[..., Any]
    rules: type[VariantSpec]

    def make_rules(self, name: str, options: Mapping[str, object]) -> VariantSpec:
        """Returns the rules under these options of the function, or raises as it would."""
        fields = self.rules.__dataclass_fields__
        return self.rules(name, **{n: value for n, value in options.items() if n in fields})

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The function's own options. One without a default has `inspect.Parameter.empty`."""
        return {
            name: parameter.default
            for name, parameter in inspect.signature(self.function).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name not in ("deterministic", "step")
        }


class FrameworkAdapter(NamedTuple):
    """A module's key source and schedule reader. Each is called only if it is needed."""

    draw_key: Callable[[], Array]
    get_current_rate: Callable[[Rate], Rate]


def get_layer_rate(spec: LayerSpec, layer: object) -> Rate:
    """Returns a layer's `rate`, or its `stddev` if its function takes that."""
    return getattr(layer, spec.rules.domain.argument)


class ResolvedArguments(NamedTuple):
    """The arguments that a module passes to its function in one call."""

    key: Array | None
    rate: Rate
    deterministic: bool | Array
    options: dict[str, Any]
    is_identity: bool  # Whether nothing is dropped or scaled.


def resolve_call_arguments(
    spec: LayerSpec,
    layer: object,
    adapter: FrameworkAdapter,
    rate: Rate | None,
    deterministic: Flag,
) -> ResolvedArguments:
    """Reads the options that a module holds as attributes, and takes a key if one is needed."""
    name = type(layer).__name__
    options = {option: getattr(layer, option, value) for option, value in spec.defaults.items()}
    rate = get_layer_rate(spec, layer) if rate is None else rate
    rate = clamp_learned_rate(rate, spec.rules.domain.argument)
    deterministic = check_flag(name, deterministic)
    rules = spec.make_rules(name, options)
    is_disabled = deterministic is True and not rules.applies_in_evaluation
    if is_schedule(rate):
        # It takes a key even where it gives 0, so that eager and jitted runs use the same keys.
        is_identity, needs_key = is_disabled, True
    else:
        resolved = resolve_rate(name, rate, None, is_disabled, rules.domain)
        is_identity, needs_key = is_zero(resolved), rules.needs_key(resolved)
    rate = 0.0 if is_identity else adapter.get_current_rate(rate)
    key = adapter.draw_key() if needs_key and deterministic is not True else None
    return ResolvedArguments(key, rate, deterministic, options, is_identity)


def call_layer(
    spec: LayerSpec,
    layer: object,
    adapter: FrameworkAdapter,
    inputs: tuple[Any, ...],
    rate: Rate | None,
    deterministic: Flag,
    return_mask: bool,
    **call_options: Any,
) -> Any:
    """Calls a module's function. `call_options` holds the options that come with the call."""
    key, rate, deterministic, options, is_identity = resolve_call_arguments(
        spec, layer, adapter, rate, deterministic
    )
    if is_identity and not return_mask:
        return inputs[0]
    result = spec.function(
        key, *inputs, rate, deterministic=deterministic, **options | call_options
    )
    return result if return_mask else result.output


DROPOUT = LayerSpec(dropout, DropoutVariant)
ALPHA_DROPOUT = LayerSpec(alpha_dropout, AlphaVariant)
GAUSSIAN_DROPOUT = LayerSpec(gaussian_dropout, GaussianDropoutVariant)
GAUSSIAN_NOISE = LayerSpec(gaussian_noise, GaussianNoiseVariant)
SPATIAL_DROPOUT = LayerSpec(spatial_dropout, DropoutVariant)
DROP_PATH = LayerSpec(drop_path, DropoutVariant)
DROP_BLOCK = LayerSpec(drop_block, DropBlockVariant)
ZONEOUT = LayerSpec(zoneout, ZoneoutVariant)
TOKEN_DROPOUT = LayerSpec(token_dropout, TokenDropoutSpec)
CONCRETE_DROPOUT = LayerSpec(concrete_dropout, ConcreteVariant)
DROP_CONNECT = LayerSpec(drop_connect, DropoutVariant)
WEIGHT_NOISE = LayerSpec(weight_noise, GaussianNoiseVariant)
STOCHASTIC_DEPTH = LayerSpec(stochastic_depth, DropoutVariant)
WORD_DROPOUT = LayerSpec(word_dropout, WordDropoutSpec)
