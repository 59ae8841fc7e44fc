"""The shared backward rule, which saves the seed and the rate and rematerializes the noise."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal


class NoiseFunctions(NamedTuple):
    """The functions that generate and apply a variant's noise in training."""

    draw_noise: Callable[[Array, Array], Array]  # (seed, rate) -> noise
    # (noise, rate, *data) -> output. It is affine in the data, whose types match the output's.
    apply: Callable[..., Array]
    is_fusible: bool  # Whether XLA can fuse `draw_noise` into the kernel that consumes the noise.


# A user context is part of jit's cache key, so a function traced in one mode is traced again.
_forward_mode = jax.make_user_context(default_value=False)


def forward_mode() -> AbstractContextManager[Any]:
    """Returns a context in which `jax.jvp`, `jax.jacfwd` and `jax.linearize` work.

    JAX cannot differentiate a `custom_vjp` forwards. Inside this context jaxdrop uses plain
    differentiation instead: the values are the same, but a backward pass stores its masks.
    `jax.grad` through `lax.custom_root` needs it too, since that calls `jax.jvp`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> f = lambda x: jaxdrop.dropout(jax.random.key(0), x, 0.5).output
    >>> with jaxdrop.forward_mode():
    ...     output, tangent = jax.jvp(f, (jnp.ones(100),), (jnp.ones(100),))
    >>> bool((output == tangent).all())
    True
    """
    return _forward_mode(True)


def is_forward_mode() -> bool:
    """Returns whether the caller is inside `forward_mode()`."""
    return _forward_mode.value


def encode_static_residual(number: int) -> Array:
    """Returns an empty array whose `len` passes the static `number` to a backward rule.

    Before 0.12.2, JAX keeps one structure of residuals for each traced `custom_vjp`, however many
    ways it is differentiated. So neither that structure, nor which residuals are the arguments
    themselves, may depend on what is perturbed. Only their shapes may.
    """
    return jnp.zeros((number, 0), bool)


def apply_with_rematerialized_noise(
    functions: NoiseFunctions, seed: Array, rate: Array, data: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Returns the output and the noise. The backward pass saves residuals of O(1) size."""
    # The returned noise is the array that is applied to `data`, so XLA shards it like `data`.
    noise = functions.draw_noise(seed, rate)
    if is_forward_mode():
        return functions.apply(noise, rate, *data), noise
    return cast(Array, _apply_noise(functions, noise, seed, rate, data)), noise


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_noise(
    functions: NoiseFunctions, noise: Array, seed: Array, rate: Array, data: tuple[Array, ...]
) -> Array:
    return functions.apply(noise, rate, *data)


def _apply_fwd(
    functions: NoiseFunctions,
    noise: CustomVJPPrimal,
    seed: CustomVJPPrimal,
    rate: CustomVJPPrimal,
    data: tuple[CustomVJPPrimal, ...],
) -> tuple[Array, Any]:
    values = tuple(x.value for x in data)
    # Only the rate's gradient depends on the data.
    saved_data = tuple(jnp.copy(x) if rate.perturbed else encode_static_residual(0) for x in values)
    residuals = seed.value, rate.value, encode_static_residual(int(rate.perturbed)), saved_data
    return functions.apply(noise.value, rate.value, *values), residuals


def _apply_bwd(functions: NoiseFunctions, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    """Returns no cotangent for the noise, since the cotangent of `rate` includes that path."""
    seed, rate, is_rate_perturbed, data = residuals
    # Without the barrier, CSE merges this draw with the forward one, and XLA stores the noise.
    if functions.is_fusible:
        seed = lax.optimization_barrier(seed)
    else:  # XLA would also schedule every layer's draw before its cotangent is available.
        seed, cotangent = lax.optimization_barrier((seed, cotangent))

    def compute_output(rate: Array, data: tuple[Array, ...]) -> Array:
        return functions.apply(functions.draw_noise(seed, rate), rate, *data)

    if not len(is_rate_perturbed):
        # The Jacobian of an affine map is constant, so any primal of the right type is valid.
        _, vjp_fn = jax.vjp(functools.partial(compute_output, rate), tuple(cotangent for _ in data))
        return None, None, None, *vjp_fn(cotangent)
    _, vjp_fn = jax.vjp(compute_output, rate, data)
    return None, None, *vjp_fn(cotangent)


_apply_noise.defvjp(_apply_fwd, _apply_bwd, symbolic_zeros=True)
