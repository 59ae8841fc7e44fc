"""Every test of JAX's version, and every use of its private parts."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import find_top_trace


def jit_with_late_inlining(function: Callable[..., Any]) -> Callable[..., Any]:
    """Asks XLA to optimize `function` once for all its callers. jax 0.10 has no such option."""
    inline: Any = getattr(jax, "Inline", None)
    return function if inline is None else jax.jit(function, inline=inline.XLA_LATE)


def to_hlo_sharding(sharding: Any, rank: int) -> Any:
    """Returns XLA's `HloSharding` for an array of this rank."""
    return sharding._to_xla_hlo_sharding(rank)


def is_from_current_trace(tracer: Tracer) -> bool:
    """Returns whether `tracer` belongs to the innermost active trace."""
    return tracer._trace is find_top_trace(())


def has_triton_bindings() -> bool:
    """Returns whether jaxlib found a CUDA plugin of its own version, which has these bindings."""
    return hasattr(importlib.import_module("jaxlib.gpu_triton"), "TritonKernel")
