"""Monte Carlo dropout. Gal and Ghahramani, "Dropout as a Bayesian Approximation", 2016."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdrop._core.arguments import check_count, check_data, check_key
from jaxdrop._core.axes import check_axis
from jaxdrop._core.results import format_result
from jaxdrop._mc.loops import compute_moments

__all__ = ["Classification", "Prediction", "classify", "predict"]

Progress = bool | Callable[[int], Any]


class Prediction(NamedTuple):
    """What `predict` returns. Each field is a tree like one sample.

    Attributes:
        mean: The samples' mean.
        variance: Their variance about it.
    """

    mean: Any
    variance: Any

    def __repr__(self) -> str:
        return format_result(self)


class Classification(NamedTuple):
    """What `classify` returns.

    Attributes:
        probabilities: The mean of the samples' probabilities, shaped like the logits.
        entropy: The entropy of that mean, in nats, without the axis of the classes.
        mutual_information: The part of the entropy that comes from the samples' disagreement.
    """

    probabilities: Array
    entropy: Array
    mutual_information: Array

    def __repr__(self) -> str:
        return format_result(self)


def predict(
    key: Array,
    fn: Callable[[Array], Any],
    num_samples: int,
    *,
    chunk_size: int = 16,
    progress: Progress = False,
) -> Prediction:
    """Returns the mean and variance of `fn(key)` over keys, in at least float32 precision.

    The variance divides by `num_samples`. With more than 8 chunks, `fn` is traced once even
    outside `jax.jit`.

    Args:
        key: One PRNG key, which the call consumes.
        fn: Takes a key, and returns any tree of arrays. `jaxdrop.nnx.sampler` and
            `jaxdrop.linen.sampler` make one from a model.
        num_samples: The number of samples. Memory does not grow with it.
        chunk_size: How many samples run at once. It changes nothing but rounding, unless the key
            is "rbg" or "unsafe_rbg", for which JAX draws other numbers under `vmap`.
        progress: True for a tqdm bar, or a callback that gets each finished chunk's size.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> fn = lambda key: jaxdrop.dropout(key, jnp.ones(3), 0.5).output
    >>> result = jaxdrop.mc.predict(jax.random.key(0), fn, 10_000)
    >>> round(float(result.mean[0]), 1), round(float(result.variance[0]), 1)
    (1.0, 1.0)
    """
    return _estimate_moments("predict", key, fn, num_samples, chunk_size, progress)


def classify(
    key: Array,
    fn: Callable[[Array], Array],
    num_samples: int,
    *,
    axis: int = -1,
    chunk_size: int = 16,
    progress: Progress = False,
) -> Classification:
    """Returns class probabilities and two uncertainty measures, in nats, from samples of logits.

    Args:
        key, num_samples, chunk_size, progress: As for `predict`.
        fn: Takes a key, and returns logits.
        axis: The class axis. If its size is 1, the logit is that of a binary classifier, and the
            probability is that of the positive class.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> fn = lambda key: jaxdrop.dropout(key, jnp.ones((5, 3)), 0.5).output
    >>> result = jaxdrop.mc.classify(jax.random.key(0), fn, 100)
    >>> result.probabilities.shape, bool((result.mutual_information < result.entropy).all())
    ((5, 3), True)
    """
    class_axis, is_binary = 0, False

    def draw_sample(key: Array) -> tuple[Array, Array]:
        nonlocal class_axis, is_binary
        logits = check_data("classify", fn(key), "fn's result")
        class_axis = check_axis("classify", "axis", axis, logits.shape)
        is_binary = logits.shape[class_axis] == 1
        return _compute_probabilities(class_axis, logits)

    means = _estimate_moments("classify", key, draw_sample, num_samples, chunk_size, progress).mean
    return _build_result(class_axis, is_binary, *means)


@functools.partial(jax.jit, static_argnums=0)
def _compute_probabilities(axis: int, logits: Array) -> tuple[Array, Array]:
    """Returns one sample's probabilities and entropy. A single logit is expanded to two classes."""
    logits = _promote_to_float(logits)
    if logits.shape[axis] == 1:
        probabilities = jax.nn.sigmoid(jnp.concatenate([logits, -logits], axis))
    else:
        probabilities = jax.nn.softmax(logits, axis)
    return probabilities, _compute_entropy(probabilities, axis)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _build_result(axis: int, is_binary: bool, mean: Array, mean_entropy: Array) -> Classification:
    entropy = _compute_entropy(mean, axis)
    probabilities = lax.slice_in_dim(mean, 0, 1, axis=axis) if is_binary else mean
    return Classification(probabilities, entropy, jnp.maximum(entropy - mean_entropy, 0))


def _compute_entropy(probabilities: Array, axis: int) -> Array:
    """Returns the entropy, with a gradient of 0 for a probability that has rounded to 0."""
    is_zero = probabilities < jnp.finfo(probabilities.dtype).tiny
    return (probabilities * -jnp.log(jnp.where(is_zero, 1, probabilities))).sum(axis)


def _estimate_moments(
    name: str,
    key: Array,
    fn: Callable[[Array], Any],
    num_samples: int,
    chunk_size: int,
    progress: Progress,
) -> Prediction:
    count = check_count(name, "num_samples", num_samples, 1)
    chunk_size = check_count(name, "chunk_size", chunk_size, 1)
    (key,) = jax.random.split(check_key(name, key), 1)  # `fold_in` alone would not consume it.

    dependencies: list[bool] = []

    def draw_sample(key: Array) -> Any:
        result = jax.tree.map(_promote_to_float, fn(key))
        return result if dependencies else _detect_key_dependence(dependencies, result)

    with _open_progress_callback(progress, count) as on_progress:
        mean, variance = compute_moments(key, draw_sample, count, chunk_size, on_progress)
    if not dependencies:
        _warn_key_unused(name)
    return Prediction(mean, variance)


def _promote_to_float(x: Any) -> Array:
    x = jnp.asarray(x)
    return (
        x
        if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize >= 4
        else x.astype(np.float32)
    )


def _detect_key_dependence(dependencies: list[bool], sample: Any) -> Any:
    """Returns `sample`. Under vmap over keys, appends to `dependencies` if it is batched."""
    probe = custom_vmap(lambda sample: sample)

    @probe.def_vmap
    def record_batching(size: int, in_batched: Any, sample: Any) -> Any:
        dependencies.append(True)
        return sample, in_batched[0]

    probe(lax.stop_gradient(sample))
    return sample


def _warn_key_unused(name: str) -> None:
    """Warns at the caller's line on every call, where `warnings.warn` would warn only once."""
    caller = sys._getframe(3)
    warnings.warn_explicit(
        f"{name}: the result of fn does not depend on its key, so all samples agree. Pass that key "
        "to dropout that is in training, has a rate above 0, and comes before the result.",
        UserWarning,
        caller.f_code.co_filename,
        caller.f_lineno,
        caller.f_globals.get("__name__", "<unknown>"),
    )


@contextlib.contextmanager
def _open_progress_callback(progress: Progress, count: int) -> Iterator[Any]:
    if progress is not True:
        yield progress
        return
    from tqdm.auto import tqdm

    with tqdm(total=count, unit="sample") as bar:
        yield bar.update
        jax.effects_barrier()
