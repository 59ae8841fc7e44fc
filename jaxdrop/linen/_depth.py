"""Stochastic depth around a linen branch."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from flax.core import lift
from flax.linen.transforms import lift_direct_transform
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag
from jaxdrop._core.rate import Rate, Step
from jaxdrop._flax.call import STOCHASTIC_DEPTH, LayerSpec, resolve_call_arguments
from jaxdrop._flax.depth import PureCall, run_layer
from jaxdrop._flax.wrapper import Wrapper
from jaxdrop._variants.depth.residual import State
from jaxdrop._variants.dropout import Rescale
from jaxdrop.linen._layer import Stochastic, make_adapter
from jaxdrop.linen._wrappers import route_call_kwargs


class StochasticDepth(Wrapper, Stochastic):
    """Returns `x + mask * layer(x) / (1 - rate)`, and skips the dropped examples' work.

    It calls `jaxdrop.stochastic_depth`. `init` runs `layer` on the whole batch.

    Attributes:
        layer: The residual branch: a module or function that returns an array like its input.
        rate: The probability of dropping an example, or a schedule.
        batched: The names of the call's keyword arguments that have a row for each example.
        batch_axis: Where the examples are, or None to keep or skip the whole layer.
        rescale, deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> dense, x = nn.Dense(4, kernel_init=nn.initializers.ones), jnp.ones((16, 4))
    >>> layer = jaxdrop.linen.StochasticDepth(dense, 0.5, deterministic=False)
    >>> key = jax.random.key(0)
    >>> jnp.unique(layer.apply(layer.init(key, x), x, rngs=key)).tolist()
    [1.0, 9.0]
    """

    spec: ClassVar[LayerSpec] = STOCHASTIC_DEPTH
    layer: Callable[..., Array]
    rate: Rate
    _: KW_ONLY
    batched: Sequence[str] = ()
    batch_axis: int | None = 0
    rescale: Rescale = "train"

    def __call__(
        self,
        inputs: ArrayLike,
        *args: Any,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Returns `inputs` plus the scaled result of `layer` on the examples that are kept.

        Args:
            inputs: The data, which is also the first argument of `layer`.
            *args: For `layer`. Each array among them has a row for each example, or one for all.
            **kwargs: For `layer`. Those that `batched` names are treated as `args` are.
            deterministic, rng, rate, step: Shared with `layer` as `DropConnect` shares them.
            return_mask: True to return `(output, mask)`.
        """
        wrapper_kwargs, layer_kwargs = route_call_kwargs(
            self, 1 + len(args), deterministic=deterministic, rng=rng, rate=rate, step=step
        )
        adapter, flag = make_adapter(self.spec, self, deterministic, rng, wrapper_kwargs["step"])
        resolved = resolve_call_arguments(self.spec, self, adapter, wrapper_kwargs["rate"], flag)

        def run_pure_call(call: PureCall, state: State) -> tuple[Any, State]:
            name, arguments = type(self).__name__, (inputs, args, kwargs | layer_kwargs)
            may_skip = not self.is_initializing()
            return run_layer(name, resolved, call, state, arguments, may_skip=may_skip)

        result: Any = lift_direct_transform(
            _lift_to_pure_function, (_call_layer,), self, run_pure_call=run_pure_call
        )
        return result if return_mask else result.output


def _call_layer(module: StochasticDepth, arguments: Callable[[], Any]) -> Any:
    args, kwargs = arguments()  # Flax would rebuild them if it saw them.
    return module.layer(*args, **kwargs)


def _lift_to_pure_function(
    method: Callable[..., Any],
    scopes: Any,
    run_pure_call: Callable[[PureCall, State], tuple[Any, State]],
) -> Any:
    """Passes the layer to `run_pure_call` as a pure function, and stores the returned changes."""

    def run_packed(make_scopes: Any, read_scopes: Any, variables: Any, rngs: Any) -> Any:
        def flatten_variables(groups: Any) -> State:
            return flatten_dict(dict(enumerate(groups[0])))

        state = flatten_variables(variables)

        def call(args: Any, kwargs: Any) -> tuple[Any, State, State]:
            inner = make_scopes(variables, rngs)
            return (
                method(inner, lambda: (args, kwargs)),
                state,
                flatten_variables(read_scopes(inner)),
            )

        result, changes = run_pure_call(call, state)
        by_scope = unflatten_dict(dict(changes))
        return result, [[by_scope.get(i, {}) for i in range(len(variables[0]))]]

    return lift.pack(run_packed, (True,), (True,), (True,))(scopes)
