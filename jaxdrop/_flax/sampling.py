"""What the linen and nnx samplers share."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdrop._core.arguments import check_key, describe_value
from jaxdrop._flax.sampler_checks import RUNNING_AVERAGE_FLAG
from jaxdrop._flax.tracing import Call, is_under_any_path


def to_name_tuple(value: str | Collection[str]) -> tuple[str, ...]:
    """Returns one name, or several, as a tuple."""
    return (value,) if isinstance(value, str) else tuple(value)


def force_running_average(norm: Any, method: Callable[..., Any], call: Call) -> Call:
    """Returns a norm's call, with `use_running_average=True` if the call decides the mode."""
    arguments, parameter = (
        call.bind(method),
        inspect.signature(method).parameters.get(RUNNING_AVERAGE_FLAG),
    )
    if parameter is None and RUNNING_AVERAGE_FLAG not in arguments:
        return call
    flag = arguments.get(RUNNING_AVERAGE_FLAG, parameter and parameter.default)
    if flag is None and vars(norm).get(RUNNING_AVERAGE_FLAG) is not None:
        return call
    if RUNNING_AVERAGE_FLAG not in list(arguments)[: len(call.args)]:
        return Call(call.args, {**call.kwargs, RUNNING_AVERAGE_FLAG: True})
    index = list(arguments).index(RUNNING_AVERAGE_FLAG)
    return Call((*call.args[:index], True, *call.args[index + 1 :]), call.kwargs)


def is_key(value: Any) -> bool:
    """Returns whether a value is an array of typed PRNG keys."""
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_no_key(path: str, value: Any, frozen: Collection[str], remedy: str) -> None:
    """Raises for a key that a model holds outside a stream, which may be meant to change."""
    if (is_key(value) or _may_be_raw_key(value)) and not is_under_any_path(path, frozen):
        raise ValueError(
            f"sampler: the model holds a key at {path}, which every sample would share. "
            f"{remedy}. If it never changes in training, or is not a key, pass frozen=[{path!r}]."
        )


@functools.partial(jax.jit, static_argnums=1)
def split_keys(key: Array, count: int) -> tuple[Array, ...]:
    """Returns `jax.random.split`, unpacked. Outside `jit`, that is one call in place of several."""
    return tuple(jax.random.split(key, count))


def make_rekey_function(key: Array) -> Callable[[Array], Array]:
    """Returns a function that gives one sample new keys. Keys that were equal stay equal."""
    return functools.partial(_fold_into_keys, _draw_uint32(key))


@jax.jit  # Outside `jit`, JAX's own operations on keys take three times as long.
def _draw_uint32(key: Array) -> Array:
    return jax.random.bits(key, dtype=np.uint32)


@jax.jit
def _fold_into_keys(sample: Array, keys: Array) -> Array:
    if keys.shape:
        return jax.vmap(_fold_into_keys, (None, 0))(sample, keys)
    return jax.random.fold_in(keys, sample)


def make_sample_function(
    run: Callable[[Array, Call], Any],
    method: Callable[..., Any],
    call: Call,
    shared_mask: bool,
    batched: Sequence[str],
) -> Callable[[Array], Any]:
    """Returns `key -> run(key, call)`, with one mask for all examples if `shared_mask`.

    Each sample gets new keys in place of those among the arguments of `method`.
    """
    for name, value in call.bind(method).items():
        if any(map(_may_be_raw_key, jax.tree.leaves(value))):
            raise TypeError(
                f"sampler: {name} holds uint32[2], which may be data or a key that every sample "
                "would share. Pass a key from jax.random.key, or cast data to another type."
            )
    if missing := [name for name in to_name_tuple(batched) if name not in call.kwargs]:
        raise ValueError(
            f"sampler: batched names {describe_value(missing)}, but the keyword arguments are "
            f"{list(call.kwargs)}. Name only those; positional arrays are always split."
        )

    def sample(key: Array, call: Call) -> Any:
        key, arguments_key = split_keys(check_key("sampler", key), 2)

        def rekey_argument(value: Any) -> Any:
            if not any(map(is_key, jax.tree.leaves(value))):
                return value
            rekey = make_rekey_function(arguments_key)
            return jax.tree.map(lambda x: rekey(x) if is_key(x) else x, value)

        kwargs = {name: rekey_argument(value) for name, value in call.kwargs.items()}
        return run(key, Call(tuple(map(rekey_argument, call.args)), kwargs))

    if shared_mask:
        return _map_over_examples(sample, call, to_name_tuple(batched))
    return lambda key: sample(key, call)


def _may_be_raw_key(value: Any) -> bool:
    return getattr(value, "shape", None) == (2,) and value.dtype == np.uint32


def _map_over_examples(
    sample: Callable[[Array, Call], Any], call: Call, batched: tuple[str, ...]
) -> Callable[[Array], Any]:
    leaves, tree = jax.tree.flatten((call.args, {name: call.kwargs[name] for name in batched}))
    arrays = {i: x for i, x in enumerate(leaves) if getattr(x, "ndim", 0) and not is_key(x)}
    if len({len(x) for x in arrays.values()}) != 1:
        raise ValueError(
            f"sampler: shared_mask needs one batch size on axis 0, got the shapes "
            f"{[x.shape for x in arrays.values()]}. Pass arrays without a batch axis by keyword, "
            "and name the keyword arguments that have one, as in batched=['mask']."
        )

    def remove_batch_axis(output: Array) -> Array:
        if jnp.shape(output)[:1] != (1,):
            raise ValueError(
                f"sampler: with shared_mask, one example gave an output of shape "
                f"{jnp.shape(output)}. Name each keyword argument that has a batch axis, "
                "as in batched=['mask']."
            )
        return output[0]

    def sample_example(key: Array, example: dict[int, Array]) -> Any:
        example_leaves = (
            example[i][None] if i in example else leaf for i, leaf in enumerate(leaves)
        )
        args, kwargs = tree.unflatten(example_leaves)
        output = sample(key, Call(args, {**call.kwargs, **kwargs}))
        return jax.tree.map(remove_batch_axis, output)

    return lambda key: jax.vmap(sample_example, (None, 0))(key, arrays)
