"""Dropout and noise on the leaves of a parameter tree."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdrop._core.arguments import Flag, check_data, check_key, check_static_flag, describe_value
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.results import Masked, Noisy
from jaxdrop._variants.base import NoiseSpec, Variant, apply_to_arrays
from jaxdrop._variants.dropout import DropoutVariant, Rescale
from jaxdrop._variants.gaussian import GaussianNoiseVariant

Select = Callable[[str, Any], bool] | Any

# How Flax, Haiku, Equinox, Keras and PyTorch name biases and the parameters of norms.
_BIAS_OR_NORM = re.compile(
    r"""(^|[/_.])(bias|biases|scale|offset|gamma|beta)[_\d]*$
    | (^|[/.])bias_[^/.]*$
    | bias_table$
    | (norms?|(^|[/_.])(ln|bn)) (_?\d+|_(f|q|k|in|out|pre|post|final))? ([/.]\d+)?
      [/.](weight|w|g|b|mean|var)$
    | (norm|(^|[/_.])(ln|bn))[_\d]*$""",
    re.IGNORECASE | re.VERBOSE,
)
# A weight named as in a formula, such as `w`, `W1` or `w_q`. Its bias is `b`, `b1` or `b_q`.
_FORMULA_WEIGHT = re.compile(r"(^|/)[wW]([^/]*)$")


class Leaf(NamedTuple):
    """One leaf of a parameter tree."""

    path: str
    value: Any
    is_selected: bool


def drop_connect(
    key: Array | None,
    params: Any,
    rate: Rate,
    *,
    select: Select = None,
    rescale: Rescale = "train",
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Any]:
    """Applies `dropout` to some leaves of a tree, each with a mask of its own.

    Wan et al., "Regularization of Neural Networks using DropConnect", 2013.

    Args:
        key, rate, rescale, deterministic, step: As for `dropout`.
        params: Any pytree.
        select: Which leaves: a function `(path, leaf) -> bool`, for paths like "Dense_0/kernel",
            or a tree of booleans that is a prefix of `params`. By default, floating leaves of
            rank 2 and up that are not named as a bias or a norm is. Choosing none is an error.

    Returns:
        `(output, mask)`, two trees like `params`. A leaf that was not selected has the mask None.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> params = {"kernel": jnp.ones((8, 8)), "bias": jnp.ones(8)}
    >>> output, mask = jaxdrop.drop_connect(jax.random.key(0), params, 0.5)
    >>> jnp.unique(output["kernel"]).tolist(), mask["bias"]
    ([0.0, 2.0], None)
    """
    variant = DropoutVariant("drop_connect", rescale)
    return Masked(*_apply_to_leaves(variant, key, params, rate, select, deterministic, step))


def weight_noise(
    key: Array | None,
    params: Any,
    stddev: Rate,
    *,
    select: Select = None,
    additive: bool = True,
    deterministic: Flag = False,
    step: Step = None,
) -> Noisy[Any]:
    """Adds N(0, stddev^2) to some leaves of a tree, or multiplies them by N(1, stddev^2).

    Args:
        key, params, select, deterministic, step: As for `drop_connect`.
        stddev: 0 or more, or a schedule. The output is differentiable in it.
        additive: False to multiply.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> output, noise = jaxdrop.weight_noise(jax.random.key(0), [jnp.ones((100, 100))], 0.5)
    >>> round(float(output[0].std()), 1)
    0.5
    """
    variant = GaussianNoiseVariant("weight_noise", additive)
    return Noisy(*_apply_to_leaves(variant, key, params, stddev, select, deterministic, step))


def _apply_to_leaves(
    variant: Variant,
    key: Array | None,
    params: Any,
    rate: Rate,
    select: Select,
    deterministic: Flag,
    step: Step,
) -> tuple[Any, Any]:
    name = variant.name
    if key is not None:
        check_key(name, key)
    leaves = select_leaves(name, select, params)
    chosen = [i for i, leaf in enumerate(leaves) if leaf.is_selected]
    if leaves and not chosen:
        raise make_empty_selection_error(name, leaves)
    treedef, outputs = jax.tree.structure(params), [leaf.value for leaf in leaves]
    noises: list[Array | None] = [None] * len(leaves)
    data = [(check_data(name, outputs[i], f"params[{leaves[i].path!r}]"),) for i in chosen]
    # A leaf's stream is its index in the whole tree, whichever other leaves are selected.
    specs = tuple(NoiseSpec(x.shape, i) for i, (x,) in zip(chosen, data, strict=True))
    results = apply_to_arrays(variant, key, data, rate, specs, deterministic, step)
    for i, output, noise in zip(chosen, *results, strict=True):
        outputs[i], noises[i] = output, noise
    return treedef.unflatten(outputs), treedef.unflatten(noises)


def select_leaves(name: str, select: Select, params: Any) -> list[Leaf]:
    """Returns every leaf of `params`, and whether `select` chooses it."""
    pairs = jax.tree.leaves_with_path(params)
    if not pairs:
        return []
    paths, values = [_format_leaf_path(path) for path, _ in pairs], [value for _, value in pairs]
    return list(map(Leaf, paths, values, _evaluate_select(name, select, params, paths, values)))


def make_empty_selection_error(name: str, leaves: list[Leaf]) -> ValueError:
    """Returns the error for a selection that would leave every parameter as it is."""
    paths = describe_value([leaf.path for leaf in leaves])
    return ValueError(
        f"{name}: select chooses none of the parameters, whose paths are {paths}. Pass a function "
        "(path, leaf) -> bool that is true for some. By default it takes floating leaves of rank "
        "2 and up, except biases and norms."
    )


@functools.lru_cache(maxsize=4096)
def _is_bias_or_norm(path: str) -> bool:
    return _BIAS_OR_NORM.search(path) is not None


def _select_default_leaves(paths: list[str], leaves: list[Any]) -> list[bool]:
    """Chooses weight matrices. Rank alone cannot tell, since layers stack and heads split."""
    # A leaf named `b` beside a weight `w` is its bias only if it has fewer axes than the weight.
    weight_ranks = {
        _FORMULA_WEIGHT.sub(r"\1b\2", path): np.ndim(x)
        for path, x in zip(paths, leaves, strict=True)
        if _FORMULA_WEIGHT.search(path)
    }
    return [
        np.ndim(x) >= 2
        and jnp.issubdtype(x.dtype, jnp.inexact)
        and sum(size != 1 for size in x.shape) >= weight_ranks.get(path, 0)
        and not _is_bias_or_norm(path)
        for path, x in zip(paths, leaves, strict=True)
    ]


def _format_leaf_path(path: tuple[Any, ...]) -> str:
    """Returns "layer/kernel", also where Flax has boxed the kernel as a variable's `value`."""
    is_boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
    return jax.tree_util.keystr(path[:-1] if is_boxed else path, simple=True, separator="/")


def _evaluate_select(
    name: str, select: Select, params: Any, paths: list[str], leaves: list[Any]
) -> list[bool]:
    if select is None:
        return _select_default_leaves(paths, leaves)
    if callable(select) and type(select) is not type(params):  # A tree may be a callable module.
        flags: Any = map(select, paths, leaves)
    else:
        try:
            flags = jax.tree.leaves(jax.tree.broadcast(select, params))
        except ValueError as error:
            raise ValueError(
                f"{name}: select does not fit params, got {describe_value(select)}. "
                "Pass a function "
                "(path, leaf) -> bool, or booleans in a tree that is a prefix of params."
            ) from error
    return [check_static_flag(name, flag, "select's choice for a leaf") for flag in flags]
