"""What every nnx layer does when it is made and called."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Literal, cast, overload

import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, describe_value
from jaxdrop._core.rate import Rate, Step, resolve_rate
from jaxdrop._flax.call import FrameworkAdapter, LayerSpec, Result, call_layer
from jaxdrop.nnx._step import RateHolder, get_current_rate

RngSource = nnx.Rngs | nnx.RngStream


class Stochastic(RateHolder):
    """A module with a mode and a random stream, held as `flax.nnx.Dropout` holds them.

    Args:
        deterministic: True to evaluate. `train()`, `eval()` and `nnx.view` set it.
        rng_collection: The stream that keys come from.
        rngs: Where the module forks its own stream from. Give it here or on the call.
    """

    def __init__(
        self, *, deterministic: bool | None, rng_collection: str, rngs: RngSource | None
    ) -> None:
        if not isinstance(rngs, RngSource | None):
            raise TypeError(
                f"{type(self).__name__}: rngs cannot be {describe_value(rngs)}. "
                "Pass nnx.Rngs(seed)."
            )
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        stream = rngs[rng_collection] if isinstance(rngs, nnx.Rngs) else rngs
        self.rngs = nnx.data(None) if stream is None else stream.fork()

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` set the mode.

        Args:
          deterministic: True to evaluate.
        """
        # `nnx.view_info` parses that docstring, and needs its indent of two spaces.
        if deterministic is not None:
            self.deterministic = deterministic

    def _draw_key(self, rngs: RngSource | Array | None = None) -> Array:
        rngs = self.rngs if rngs is None else rngs
        if rngs is None:
            raise ValueError(
                f"{type(self).__name__}: rngs is None, but training needs a key. "
                "Pass rngs=nnx.Rngs(seed) to the constructor or the call, or call model.eval()."
            )
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs[self.rng_collection]
        return rngs() if isinstance(rngs, nnx.RngStream) else rngs


class Layer(Stochastic):
    """A module that calls one jaxdrop function, and holds its `options` as attributes."""

    spec: ClassVar[LayerSpec]

    def __init__(
        self,
        rate: Rate,
        options: Mapping[str, object],
        deterministic: bool | None,
        rng_collection: str,
        rngs: RngSource | None,
    ) -> None:
        Stochastic.__init__(
            self, deterministic=deterministic, rng_collection=rng_collection, rngs=rngs
        )
        rules = self.spec.make_rules(type(self).__name__, options)
        resolve_rate(rules.name, rate, None, True, rules.domain)
        setattr(self, rules.domain.argument, rate)
        for option, value in options.items():
            # nnx would take an array for state.
            value = value.tolist() if isinstance(value, np.ndarray | Array) else value
            is_sizes = isinstance(value, list) and option != "select"
            setattr(self, option, tuple(cast(list[int], value)) if is_sizes else value)

    def _make_adapter(
        self, deterministic: Flag | None, rngs: RngSource | Array | None, step: Step
    ) -> tuple[FrameworkAdapter, Flag]:
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(
                f"{type(self).__name__}: deterministic is None. Pass it to the constructor or the "
                "call, or set it with model.train(), model.eval() or nnx.view."
            )
        adapter = FrameworkAdapter(
            lambda: self._draw_key(rngs), lambda rate: get_current_rate(self, rate, step)
        )
        return adapter, deterministic

    def _call(
        self,
        inputs: tuple[Any, ...],
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
        **call_options: Any,
    ) -> Any:
        adapter, deterministic = self._make_adapter(deterministic, rngs, step)
        return call_layer(
            self.spec, self, adapter, inputs, rate, deterministic, return_mask, **call_options
        )


class UnaryLayer(Layer, Generic[Result]):
    """The call of every layer that takes one array. `Result` is its function's named tuple."""

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[True],
    ) -> Result: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool,
    ) -> Array | Result: ...

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
    ) -> Array | Result:
        """Returns the output.

        Args:
            inputs: The data.
            deterministic: True to evaluate. It may be traced.
            rngs: An `nnx.Rngs`, a stream or a key, to use instead of the module's stream.
            rate: Replaces the module's rate for this call.
            step: Where to read a schedule, instead of the step that `set_step` stored.
            return_mask: True to return the function's whole result, such as `(output, mask)`.
        """
        return self._call((inputs,), deterministic, rngs, rate, step, return_mask)
