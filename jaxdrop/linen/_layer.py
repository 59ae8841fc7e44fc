"""What every linen layer does on a call."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, fields
from typing import Any, ClassVar, Generic, Literal, overload

import jax
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag
from jaxdrop._core.rate import Rate, Step
from jaxdrop._flax.call import FrameworkAdapter, LayerSpec, Result, call_layer, get_layer_rate
from jaxdrop.linen._step import declare_step, get_current_rate


def make_adapter(
    spec: LayerSpec, module: Any, deterministic: Flag | None, rng: Array | None, step: Step
) -> tuple[FrameworkAdapter, Flag]:
    """Returns the host and mode of a bound module with the attributes of `flax.linen.Dropout`."""
    declare_step(module, get_layer_rate(spec, module))
    adapter = FrameworkAdapter(
        draw_key=lambda: module.make_rng(module.rng_collection) if rng is None else rng,
        get_current_rate=lambda rate: get_current_rate(module, rate, step),
    )
    return adapter, nn.merge_param("deterministic", module.deterministic, deterministic)


def call(
    spec: LayerSpec,
    module: Any,
    inputs: tuple[Any, ...],
    deterministic: Flag | None = None,
    rng: Array | None = None,
    rate: Rate | None = None,
    step: Step = None,
    return_mask: bool = False,
    **call_options: Any,
) -> Any:
    """Calls a function for such a module."""
    adapter, deterministic = make_adapter(spec, module, deterministic, rng, step)
    return call_layer(
        spec, module, adapter, inputs, rate, deterministic, return_mask, **call_options
    )


def iter_modules(tree: Any) -> Iterator[nn.Module]:
    """Yields the modules in a tree, and those among their attributes at any depth."""
    for module in jax.tree.leaves(tree):
        if isinstance(module, nn.Module):
            yield module
            names = (field.name for field in fields(module) if field.name != "parent")
            yield from iter_modules([vars(module).get(name) for name in names])


class Stochastic(nn.Module):
    """A module that draws keys.

    Attributes:
        deterministic: True to evaluate. Give it here or on the call.
        rng_collection: The stream that keys come from.
    """

    _: KW_ONLY
    deterministic: bool | None = None
    rng_collection: str = "dropout"


class UnaryLayer(nn.Module, Generic[Result]):
    """The call of every layer that takes one array. `Result` is its function's named tuple."""

    spec: ClassVar[LayerSpec]

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[True],
    ) -> Result: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool,
    ) -> Array | Result: ...

    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
    ) -> Array | Result:
        """Returns the output.

        Args:
            inputs: The data.
            deterministic: True to evaluate. It may be traced.
            rng: A key to use instead of the module's stream.
            rate: Replaces the module's rate for this call.
            step: Where to read a schedule, instead of the step that `set_step` stored.
            return_mask: True to return the function's whole result, such as `(output, mask)`.
        """
        return call(self.spec, self, (inputs,), deterministic, rng, rate, step, return_mask)
