"""Computes a site with `attention`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdrop._accelerate.graph import Value
from jaxdrop._accelerate.hiding import ARITHMETIC, Hidden, hide
from jaxdrop._accelerate.layout import Group, Placed, arranged, flat
from jaxdrop._accelerate.masks import own_key, rate_of
from jaxdrop._accelerate.site import Site
from jaxdrop._attention.api import attention
from jaxdrop._core.axes import get_varying_axes, mark_varying
from jaxdrop._core.noise import get_working_dtype


def attend(site: Site, operands: list[Any]) -> Array:
    """Returns what the site's second product did, given the arrays of `site.inputs`."""
    aval = site.mixing.output.value.aval

    def compute(*operands: Any) -> Array:
        return _attend(site, dict(zip(site.inputs, operands, strict=True)))

    # The axes are rearranged in ways that an explicit sharding may not be able to follow.
    if axes := aval.sharding.mesh.explicit_axes:
        output: Any = jax.sharding.auto_axes(compute, axes=axes, out_sharding=aval.sharding)(
            *operands
        )
    else:
        output = compute(*operands)
    return mark_varying(aval.manual_axis_type.varying, output)


def _attend(site: Site, arrays: Mapping[Value, Any]) -> Array:
    logits, mixing, roles = site.logits, site.mixing, site.roles

    def read(x: Placed) -> Array:
        return arranged(jnp, arrays[x.value], x, roles.of_weights)

    def data(x: Placed, groups: tuple[Group, ...], features: Group) -> Array:
        return arranged(jnp, arrays[x.value], x, (*groups, features), full=True).astype(dtype)

    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(x.value.dtype for x in (logits.q, logits.k, mixing.v)))
    if any(step.kind in ("add", "sub") and step.dtype == np.float64 for step in logits.steps):
        dtype = np.dtype(np.float64)  # A deep bias in a narrower type would round products away.
    q = data(logits.q, roles.of_queries, logits.features)
    k = data(logits.k, roles.of_keys, logits.features)
    v = data(mixing.v, roles.of_keys, mixing.features)
    scale: Any = site.scaling.scale
    if site.scaling.by_query:
        factor = _factor(site.scaling.by_query, read, dtype)
        if dtype == np.float16:  # Its range is too small for queries times any factor.
            largest = lax.stop_gradient(abs(factor).max())
            largest = jnp.where(largest > 0, largest, 1)
            factor, scale = factor / largest, scale * largest
        q = (q.astype(factor.dtype) * factor).astype(dtype)
    hidden = hide(site.hiding, logits.steps, read, dtype)
    seeing = q if hidden.blind is None else jnp.where(_by_query(hidden.blind), 0, q)

    key, rate = None, 0.0
    if site.dropout and site.draw:
        key, chance = (arrays[value] for value in site.draw.inputs)
        key, rate = own_key(key), rate_of(chance, site.dropout.keeps)
    output = _mapped(site, rate, scale)(key, seeing, k, v, hidden.mask, hidden.bias)

    output = output.astype(get_working_dtype(dtype))
    if hidden.sunk is not None:
        output += _gradient_of_sunk(site, hidden, output, (rate, scale, key, q, k, v))
    if hidden.undefined is not None:
        output = jnp.where(_by_query(hidden.undefined), np.nan, output)
    factor = _factor([step for step in site.factors if step.kind != "hide"], read, dtype)
    if site.dropout:  # The program's own factors take the place of `attention`'s.
        factor = jnp.where(rate < 1, factor * jnp.asarray(1 - rate, output.dtype), 0)
    output *= factor
    for step in site.factors:
        if step.condition:
            output = jnp.where(_by_query(read(step.condition)) == step.shows, output, 0)
    return _as_product(site, output.astype(mixing.output.value.dtype))


def _gradient_of_sunk(site: Site, hidden: Hidden, output: Array, operands: Any) -> Array:
    """Returns zeros whose gradient is that of the visible keys' products in blind rows.

    Such a row averages its visible and hidden keys alike. Attention over the visible ones alone
    gives their gradient, once it is scaled by their share and centred on the whole row's output.
    """

    def zeros(sunk: Array, bias: Array, output: Array, *operands: Any) -> Array:
        rate, scale, key, q, k, v = operands
        peak = bias.max(-1, keepdims=True)
        counts = (x.sum(-1, output.dtype, keepdims=True) for x in (sunk, bias == peak))
        share = _by_query(jnp.divide(*counts))
        bias = jnp.where(sunk.any(-1, keepdims=True), peak, 0)
        call = _mapped(site, 0.0 if key is None else rate, scale, return_residual=True)
        own, total = call(key, q, k, lax.stop_gradient(v), sunk, bias)
        own, total = own.astype(output.dtype), jnp.where(share > 0, total[..., None], 0)
        change, growth = (x - lax.stop_gradient(x) for x in (own, total))
        return jnp.where(share > 0, share * (change + growth * lax.stop_gradient(own - output)), 0)

    # Shards may take different branches, so neither branch may hold a collective.
    operands = hidden.sunk, *lax.stop_gradient((hidden.bias, output)), *operands
    operands = jax.tree.map(jnp.asarray, operands)
    axes = get_varying_axes(*jax.tree.leaves(operands))
    operands = jax.tree.map(functools.partial(mark_varying, axes), operands)
    branches = zeros, lambda sunk, bias, output, *_: jnp.zeros_like(output)
    choose = jax.checkpoint(lambda is_needed, *xs: lax.cond(is_needed, *branches, *xs))
    return choose(_in_any_example(operands[0].any()), *operands)


@custom_vmap
def _in_any_example(flag: Array) -> Array:
    """Returns one flag for all that `vmap` maps over, so that a `cond` on it stays a branch."""
    return flag


_in_any_example.def_vmap(lambda size, is_batched, flags: (_in_any_example(flags.any()), False))


def _mapped(site: Site, rate: Any, scale: Any, **options: Any) -> Callable[..., Any]:
    """Returns `attention` with the site's options, mapped over any batch of keys."""
    roles, band = site.roles, site.hiding.band
    drawn = site.dropout.condition if site.dropout else None
    shared = [
        i
        for i, group in enumerate(roles.of_weights[-4:])
        if not (drawn and drawn.varies_along(group))
    ]

    def call(depth: int, key: Any, q: Any, k: Any, v: Any, mask: Any, bias: Any) -> Any:
        if depth:
            axes = [None if x is None or x.shape[0] == 1 else 0 for x in (mask, bias)]
            mask, bias = (x[0] if x is not None and x.shape[0] == 1 else x for x in (mask, bias))
            inner = jax.vmap(functools.partial(call, depth - 1), (0, 0, 0, 0, *axes))
            return inner(key, q, k, v, mask, bias)
        if key is not None:  # Shards that had one key had one mask.
            key = mark_varying(get_varying_axes(*jax.tree.leaves((q, k, v, mask, bias))), key)
        return attention(
            *(key, q, k, v, rate),
            mask=mask,
            bias=bias,
            scale=scale,
            logits_soft_cap=site.scaling.cap,
            local_window_size=band,
            broadcast_dims=shared,
            precision=site.precision,
            **options,
        )

    return functools.partial(call, len(roles.mapped))


def _by_query(x: Array) -> Array:
    """(B, H, T, 1) to (B, T, H, 1)."""
    return x.swapaxes(-2, -3)


def _factor(steps: Any, read: Callable[[Placed], Array], dtype: Any) -> Array:
    """Returns the product of factors that are the same for all keys, laid out as the queries."""
    factor = jnp.ones((), get_working_dtype(dtype))
    for step in steps:
        factor = ARITHMETIC[step.kind](factor, _by_query(read(step.operand)).astype(factor.dtype))
    return factor


def _as_product(site: Site, output: Array) -> Array:
    """Gives `attention`'s output the layout that the second product had."""
    value, layout = site.mixing.output
    own, wanted = flat(*site.roles.of_queries, site.mixing.features), flat(*layout)
    output = output.reshape([axis.size for axis in own])
    return lax.transpose(output, [own.index(axis) for axis in wanted]).reshape(value.shape)
