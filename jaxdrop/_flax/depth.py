"""What the linen and nnx `StochasticDepth` share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import describe_value
from jaxdrop._core.results import Masked
from jaxdrop._flax.call import ResolvedArguments
from jaxdrop._flax.sampling import to_name_tuple
from jaxdrop._variants.depth.api import is_list_of_numbers, run_branch
from jaxdrop._variants.depth.residual import Branch, State
from jaxdrop._variants.dropout import DropoutVariant

# (args, kwargs) -> the layer's result, and its whole state before and after the call.
PureCall = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, State, State]]


def run_layer(
    name: str,
    resolved: ResolvedArguments,
    call: PureCall,
    state: State,
    arguments: tuple[ArrayLike, tuple[Any, ...], dict[str, Any]],
    *,
    is_opaque: Callable[[Any], bool] = lambda value: False,
    may_skip: bool = True,
) -> tuple[Masked[Array], State]:
    """Returns stochastic depth around a layer, and the entries of its state that have changed.

    The arrays among the positional arguments, and among the keywords that the option `batched`
    names, are gathered with `x`. Arrays inside an opaque value are not.
    """
    (x, args, kwargs), options = arguments, resolved.options
    batched_kwargs = _select_batched_kwargs(name, to_name_tuple(options["batched"]), kwargs)
    leaves, tree = jax.tree.flatten(
        (args, batched_kwargs), lambda v: is_opaque(v) or is_list_of_numbers(v)
    )
    array_indices = [i for i, leaf in enumerate(leaves) if _has_batch_axis(leaf)]

    def run_branch_layer(x: Array, arrays: list[Array]) -> tuple[Any, State]:
        gathered = dict(zip(array_indices, arrays, strict=True))
        args, batched_kwargs = tree.unflatten(
            gathered.get(i, leaf) for i, leaf in enumerate(leaves)
        )
        result, before, after = call((x, *args), kwargs | batched_kwargs)
        return result, _get_changed_entries(before, after)

    return run_branch(
        DropoutVariant(name, options["rescale"]),
        resolved.key,
        Branch(run_branch_layer, state),
        x,
        resolved.rate,
        [leaves[i] for i in array_indices],
        options["batch_axis"],
        resolved.deterministic,
        may_skip=may_skip,
    )


def _select_batched_kwargs(
    name: str, batched: tuple[str, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    if not all(isinstance(each, str) for each in batched):
        raise TypeError(
            f"{name}: batched must name keyword arguments, got {describe_value(batched)}. "
            "Pass names, as in batched=['mask'], and give the arrays to the call."
        )
    return {each: kwargs[each] for each in batched if each in kwargs}


def _has_batch_axis(value: Any) -> bool:
    return is_list_of_numbers(value) or (isinstance(value, Array | np.ndarray) and value.ndim > 0)


def _get_changed_entries(before: State, after: State) -> State:
    def get_leaf_ids(value: Any) -> list[int]:
        return list(map(id, jax.tree.leaves(value)))

    return {
        path: value
        for path, value in after.items()
        if path not in before or get_leaf_ids(value) != get_leaf_ids(before[path])
    }
