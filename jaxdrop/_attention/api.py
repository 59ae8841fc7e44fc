"""The public functions."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdrop._attention.arguments import NAME, check_problem
from jaxdrop._attention.backends.table import select_backend
from jaxdrop._attention.dropout_mask import draw_dropout
from jaxdrop._attention.normalization import normalize_operands
from jaxdrop._attention.primitive.derivative import compute_attention
from jaxdrop._attention.problem import Operands, Results, Settings
from jaxdrop._core.arguments import Flag, check_choice, check_flag, check_key
from jaxdrop._core.axes import (
    Axes,
    check_key_varies,
    get_noise_shape,
    get_varying_axes,
    make_grid_like,
    mark_varying,
)
from jaxdrop._core.noise import get_working_dtype
from jaxdrop._core.rate import Rate, Step, is_zero, resolve_rate
from jaxdrop._core.results import format_result
from jaxdrop._core.schedule import is_schedule

Implementation = Literal["xla", "triton", "cudnn"] | None


class Attended(NamedTuple):
    """The output of attention, and the log-sum-exp of each query's logits."""

    output: Array
    residual: Array

    def __repr__(self) -> str:
        return format_result(self)


class _Options(TypedDict, total=False):
    """The options of `attention` that its result's type does not depend on."""

    bias: ArrayLike | None
    mask: ArrayLike | None
    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    prefix_lengths: ArrayLike | None
    query_offset: ArrayLike | None
    logits_soft_cap: float | None
    relative_bias: ArrayLike | None
    broadcast_dims: Axes
    precision: lax.PrecisionLike
    implementation: Implementation
    deterministic: Flag
    step: Step


@overload
def attention(
    key: Array | None,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rate: Rate,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Options],
) -> Array: ...


@overload
def attention(
    key: Array | None,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rate: Rate,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Options],
) -> Attended: ...


def attention(
    key: Array | None,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rate: Rate,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    prefix_lengths: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    relative_bias: ArrayLike | None = None,
    return_residual: bool = False,
    broadcast_dims: Axes = (),
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
    deterministic: Flag = False,
    step: Step = None,
) -> Array | Attended:
    """Returns `dropout(softmax(scale * q @ k.T + bias)) @ v`, without building the weights.

    The layout is that of `jax.nn.dot_product_attention`, and all the options combine. A query that
    sees no key gives zeros and passes no gradient, and a key that no query sees has no effect, even
    if they are NaN. `attention_keep_mask` returns the dropout mask.

    Args:
        key: One PRNG key, which the call consumes. May be None in evaluation.
        q: Queries, (B, T, H, D) or (T, H, D).
        k: Keys, (B, S, K, D) or (S, K, D), where K divides H.
        v: Values, like `k`, with a head size of their own.
        rate: The probability of dropping a weight: a number, a traced scalar or a schedule.
        bias: Added to the logits. It broadcasts against (B, H, T, S).
        mask: True where a query sees a key. It broadcasts against (B, H, T, S).
        scale: Multiplies the logits. It may be traced, and is `1 / sqrt(D)` by default.
        is_causal: Whether query `i` sees only the keys up to `i`.
        query_seq_lengths: How many queries of each example are real. The rest give zeros.
        key_value_seq_lengths: How many keys of each example are visible.
        local_window_size: How many keys a query sees on each side, or `(left, right)`.
        segment_ids: Integers (B, T) in any order, or a pair for the queries and the keys. A query
            sees only the keys that have its id.
        prefix_lengths: With `is_causal`, every query of an example also sees this many first keys,
            even outside its window.
        query_offset: One integer, or one for each example. For causality, windows and
            `relative_bias`, query `i` lines up with key `i + query_offset`.
        logits_soft_cap: A static `c`. Scaled logits become `c tanh(logits / c)` before any bias.
        relative_bias: (H or 1, T + S - 1). Logit (h, i, j) gains entry `[h, j - i + T - 1]`.
            With `query_offset`, it is the full pass's table, (H or 1, 2S - 1), and the entry is
            `[h, j - (i + query_offset) + S - 1]`.
        return_residual: Whether to return each query's log-sum-exp too.
        broadcast_dims: Axes of (B, H, T, S) that share one dropout mask. B is axis 0 even where
            the inputs have no batch axis.
        precision: That of the matrix products, as in `jnp.einsum`.
        implementation: "xla", "triton" or "cudnn", which never falls back; or None for the
            fastest that can run here. `attention_implementation` tells which that is.
        deterministic: True to evaluate. May be traced.
        step: Where to read the schedule.

    Returns:
        An array like `q`, with the head size of `v`. With `return_residual`, the named tuple
        `(output, residual)`. The residual is (B, T, H), in float32 at the least. It is taken before
        dropout, and is -inf for a query that sees no key.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> x = jnp.ones((2, 64, 4, 16))
    >>> output = jaxdrop.attention(jax.random.key(0), x, x, x, 0.1, is_causal=True)
    >>> output.shape, round(float(output.mean()), 1)
    ((2, 64, 4, 16), 1.0)
    """
    if key is not None:
        check_key(NAME, key)
    settings, operands = check_problem(
        q,
        k,
        v,
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        segment_ids=segment_ids,
        prefix_lengths=prefix_lengths,
        query_offset=query_offset,
        logits_soft_cap=logits_soft_cap,
        relative_bias=relative_bias,
        return_residual=return_residual,
        precision=precision,
        implementation=implementation,
    )
    shape = get_noise_shape(NAME, operands.weights_shape, broadcast_dims)
    resolved = resolve_rate(NAME, rate, step, check_flag(NAME, deterministic))
    if is_zero(resolved):
        return _run_attention(*_specialize_for_cudnn(settings, operands), None, None)
    return _run_attention(settings, operands, shape, (check_key(NAME, key), resolved))


def attention_implementation(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rate: Rate,
    *,
    broadcast_dims: Axes = (),
    deterministic: Flag = False,
    step: Step = None,
    platform: str | None = None,
    **options: Any,
) -> str:
    """Returns the name of the implementation that `attention` picks for these arguments.

    On a mesh, the choice is made for each device's shard of them.

    Args:
        q, k, v, rate, broadcast_dims, deterministic, step, **options: As for `attention`.
        platform: Where the call runs: "cpu", "gpu" or "tpu". By default where `q` is, or for a
            traced `q`, JAX's default back end.

    >>> import jax.numpy as jnp, jaxdrop
    >>> x = jnp.ones((2, 64, 4, 16))
    >>> jaxdrop.attention_implementation(x, x, x, 0.1, is_causal=True, platform="cpu")
    'xla'
    """
    check_choice("attention_implementation", "platform", platform, (None, "cpu", "gpu", "tpu"))
    settings, operands = check_problem(q, k, v, **options)
    get_noise_shape(NAME, operands.weights_shape, broadcast_dims)
    if platform is None and not isinstance(operands.q, Tracer):
        platform = next(iter(operands.q.devices())).platform
    is_eval = check_flag(NAME, deterministic)
    # Without `step`, a schedule's rate is assumed to be above 0.
    assumed_rate = 0.5 if is_schedule(rate) and step is None else rate
    if is_zero(resolve_rate(NAME, assumed_rate, step, is_eval)):
        settings, operands = _specialize_for_cudnn(settings, operands)
    else:
        operands = dataclasses.replace(operands, dropout=rate)
    platform = platform or jax.default_backend()
    return select_backend(settings, operands, "cuda" if platform == "gpu" else platform).name


def _specialize_for_cudnn(settings: Settings, operands: Operands) -> tuple[Settings, Operands]:
    """Makes a float `scale` static if that allows cuDNN, which needs a compile-time scale."""
    if not isinstance(operands.scale, float):
        return settings, operands
    static = dataclasses.replace(settings, scale=operands.scale)
    unscaled = dataclasses.replace(operands, scale=None)
    is_cudnn = select_backend(static, unscaled, "cuda").name == "cudnn"
    return (static, unscaled) if is_cudnn else (settings, operands)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _run_attention(
    settings: Settings,
    operands: Operands,
    mask_shape: tuple[int, ...] | None,
    dropout: tuple[Array, Array | float] | None,
) -> Array | Attended:
    has_batch = operands.q.ndim == 4
    operands = normalize_operands(operands)
    q, dtype = operands.q, get_working_dtype(operands.q.dtype)
    query_rows = q.swapaxes(1, 2)[..., :1]
    if dropout is not None and mask_shape is not None:
        key, rate = dropout
        check_key_varies(NAME, key, *jax.tree.leaves(operands))
        # The multiplication exposes an invalid rate's NaN to checkify, which cannot enter a pass.
        rate = lax.stop_gradient(jnp.full((1, 1, 1, 1), rate, dtype) * 1)
        operands = dataclasses.replace(
            operands, dropout=draw_dropout(key, make_grid_like(query_rows, mask_shape), rate)
        )
    if 0 in (*q.shape[:3], *operands.k.shape[:3]):
        shape = (*q.shape[:3], operands.v.shape[3])
        residual = jnp.full_like(query_rows, -np.inf, dtype, (*query_rows.shape[:3], 1))
        results = Results(
            jnp.zeros(shape, q.dtype, out_sharding=make_grid_like(q, shape).sharding), residual
        )
    else:
        axes = get_varying_axes(*jax.tree.leaves(operands))
        operands = jax.tree.map(functools.partial(mark_varying, axes), operands)
        results = compute_attention(settings, operands)
    output = results.output
    if not settings.return_residual or results.residual is None:
        return output if has_batch else output[0]
    residual = results.residual[..., 0].swapaxes(1, 2)
    return Attended(output, residual) if has_batch else Attended(output[0], residual[0])
