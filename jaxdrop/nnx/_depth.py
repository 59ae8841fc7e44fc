"""Stochastic depth around an nnx branch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_flag
from jaxdrop._core.rate import Rate, Step
from jaxdrop._flax.call import STOCHASTIC_DEPTH, resolve_call_arguments
from jaxdrop._flax.depth import run_layer
from jaxdrop._flax.wrapper import Wrapper
from jaxdrop._variants.depth.residual import State
from jaxdrop._variants.dropout import Rescale
from jaxdrop.nnx._graph import check_layer, get_leaves, is_node
from jaxdrop.nnx._layer import Layer, RngSource
from jaxdrop.nnx._wrappers import route_call_kwargs, set_mode


class StochasticDepth(Wrapper, Layer):
    """Returns `x + mask * layer(x) / (1 - rate)`, and skips the dropped examples' work.

    It calls `jaxdrop.stochastic_depth`.

    Args:
        layer: The residual branch: a module or function that returns an array like its input.
            A function may get modules as arguments, but may not close over them.
        rate: The probability of dropping an example, or a schedule.
        batched: The names of the call's keyword arguments that have a row for each example.
        batch_axis: Where the examples are, or None to keep or skip the whole layer.
        rescale, deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> linear = nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> layer = jaxdrop.nnx.StochasticDepth(linear, 0.5, rngs=nnx.Rngs(0))
    >>> jnp.unique(layer(jnp.ones((16, 4)))).tolist()
    [1.0, 9.0]
    """

    spec = STOCHASTIC_DEPTH

    def __init__(
        self,
        layer: Callable[..., Array],
        rate: Rate,
        *,
        batched: Sequence[str] = (),
        batch_axis: int | None = 0,
        rescale: Rescale = "train",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"batched": batched, "batch_axis": batch_axis, "rescale": rescale}
        super().__init__(rate, options, deterministic, rng_collection, rngs)
        self.layer = check_layer(type(self).__name__, layer)

    def __call__(
        self,
        inputs: ArrayLike,
        *args: Any,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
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
            deterministic, rngs, rate, step: Shared with `layer` as `DropConnect` shares them.
            return_mask: True to return `(output, mask)`.
        """
        name = type(self).__name__
        flag = None if deterministic is None else check_flag(name, deterministic)
        wrapper_kwargs, layer_kwargs = route_call_kwargs(
            self.layer, 1 + len(args), deterministic=flag, rngs=rngs, rate=rate, step=step
        )
        adapter, mode = self._make_adapter(flag, rngs, wrapper_kwargs["step"])
        resolved = resolve_call_arguments(self.spec, self, adapter, wrapper_kwargs["rate"], mode)
        kwargs |= layer_kwargs
        nodes = _find_nodes((self.layer, args, kwargs))

        def call(args: Any, kwargs: Any) -> tuple[Any, State, State]:
            # A copy belongs to the trace in progress, so it may change its state.
            copies = _copy_nodes(nodes)
            by_identity = dict(zip(map(id, nodes), copies, strict=True))
            layer, args, kwargs = jax.tree.map(
                lambda x: by_identity.get(id(x), x), (self.layer, args, kwargs), is_leaf=is_node
            )
            set_mode(layer, flag)
            before = {path: jax.tree.leaves(leaf) for path, leaf in get_leaves(copies).items()}
            return layer(*args, **kwargs), before, get_leaves(copies)

        result, changes = run_layer(
            name, resolved, call, get_leaves(nodes), (inputs, args, kwargs), is_opaque=is_node
        )
        if changes:
            nnx.update(nodes, nnx.from_flat_state(changes))
        return result if return_mask else result.output


def _find_nodes(tree: Any) -> list[Any]:
    """Returns the modules, streams and variables in a tree, which a call may change."""
    return list(filter(is_node, jax.tree.leaves(tree, is_node)))


def _copy_nodes(nodes: list[Any]) -> list[Any]:
    structure, leaves = nnx.flatten(nodes, graph=True)
    # A variable may hold a container, which `copy_variables` would share.
    return nnx.unflatten(structure, jax.tree.map(lambda x: x, leaves.leaves))
