"""Standard dropout against one multiply, Flax with each PRNG implementation, and PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import nnx
from jax import Array

import jaxdrop
from benchmarks.timing import (
    ON_GPU,
    compute_geometric_means,
    make_jitted_call,
    make_random_array,
    measure_compile_seconds,
    print_table,
    time_implementations,
    to_torch,
    torch,
)

RATE = 0.1
MEDIUM_SHAPES = [(1009, 1013), (32, 112, 112, 3), (8, 512, 768), (17, 577, 769)]
LARGE_SHAPES = [(64, 1024, 1024), (29, 1201, 1999)]
GPU_SHAPES = [(16, 4096, 4096), (61, 1999, 2200), (31, 2003, 3001)]
FLAX_KEY_IMPLS = {"Flax": "threefry2x32", "Flax rbg": "rbg", "Flax philox": "philox2x32"}


def apply_jaxdrop_dropout(key: Array, x: Array) -> Array:
    return jaxdrop.dropout(key, x, RATE).output


def apply_flax_dropout(key: Array, x: Array) -> Array:
    return nn.Dropout(RATE, deterministic=False).apply({}, x, rng=key)


def multiply_by_constant(key: Array, x: Array) -> Array:
    return x * 1.125


def make_forward_backward(function: Callable[[Array, Array], Array]) -> Callable[..., Any]:
    def call(key: Array, x: Array, cotangent: Array) -> Any:
        output, vjp_fn = jax.vjp(functools.partial(function, key), x)
        # As in a model, the backward pass cannot start until the forward pass completes.
        output, cotangent = jax.lax.optimization_barrier((output, cotangent))
        return output, vjp_fn(cotangent)

    return call


def time_array_shape(
    shape: tuple[int, ...], dtype: str, include_backward: bool
) -> dict[str, float]:
    arrays = [make_random_array(shape, dtype, seed) for seed in range(1 + include_backward)]
    functions = {
        "jaxdrop": apply_jaxdrop_dropout,
        "multiply": multiply_by_constant,
    } | dict.fromkeys(FLAX_KEY_IMPLS, apply_flax_dropout)
    implementations = {
        name: make_jitted_call(
            make_forward_backward(function) if include_backward else function,
            jax.random.key(0, impl=FLAX_KEY_IMPLS.get(name)),
            *arrays,
        )
        for name, function in functions.items()
    }
    if torch:
        x, *cotangent = map(to_torch, arrays)
        x.requires_grad_(include_backward)

        def run_pytorch() -> Any:
            output = torch.nn.functional.dropout(x, RATE)
            return torch.autograd.grad(output, x, cotangent) if include_backward else output

        implementations["PyTorch"] = run_pytorch
    return time_implementations(implementations, round_count=5)


def benchmark_arrays() -> None:
    groups = {"1 to 8 million": MEDIUM_SHAPES, "beyond the cache": LARGE_SHAPES}
    if ON_GPU:
        groups = {str(shape): [shape] for shape in GPU_SHAPES}
    rows = {
        f"{group}, {dtype}, {label}": compute_geometric_means(
            time_array_shape(shape, dtype, include_backward) for shape in shapes
        )
        for group, shapes in groups.items()
        for dtype in ("float32", "bfloat16")
        for label, include_backward in (("forward", False), ("both passes", True))
    }
    print_table("Elements", rows)


def make_stack_gradient(dropout_class: Any, num_layers: int, rate: Any = RATE) -> tuple[Any, ...]:
    """Returns the gradient of a stack of small linen layers, and its arguments."""

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x: Array) -> Array:
            for _ in range(num_layers):
                x = dropout_class(rate, deterministic=False)(nn.relu(nn.Dense(x.shape[-1])(x)))
            return jnp.sum(x * x)

    def compute_gradient(params: Any, other_variables: Any, key: Array, x: Array) -> Any:
        return jax.grad(lambda p: Stack().apply({"params": p, **other_variables}, x, rngs=key))(
            params
        )

    key, x = jax.random.key(0), make_random_array((128, 512))
    other_variables = jaxdrop.linen.set_step(Stack().init(key, x), 5)
    return compute_gradient, other_variables.pop("params"), other_variables, key, x


def benchmark_overheads() -> None:
    key, x = jax.random.key(0), make_random_array((1000,))
    linen_classes = {"jaxdrop": jaxdrop.linen.Dropout, "Flax": nn.Dropout}
    nnx_classes = {"jaxdrop": jaxdrop.nnx.Dropout, "Flax": nnx.Dropout}
    functions = {
        "jaxdrop": apply_jaxdrop_dropout,
        "Flax": lambda key, x: nnx.Dropout(RATE)(x, rngs=key),
    }
    partial = functools.partial
    cases = {
        "1,000 elements, jit": {name: make_jitted_call(f, key, x) for name, f in functions.items()},
        "1,000 elements, eager": {name: partial(f, key, x) for name, f in functions.items()},
        "1,000 elements, eager grad": {
            name: partial(make_forward_backward(f), key, x, x) for name, f in functions.items()
        },
        "1,000 elements, vmap over 16 keys": {
            name: make_jitted_call(jax.vmap(f, (0, None)), jax.random.split(key, 16), x)
            for name, f in functions.items()
        },
        "1,000 elements, eager linen": {
            name: partial(dropout_class(RATE, deterministic=False).apply, {}, x, rngs=key)
            for name, dropout_class in linen_classes.items()
        },
        "1,000 elements, eager nnx": {
            name: partial(dropout_class(RATE, rngs=nnx.Rngs(0)), x)
            for name, dropout_class in nnx_classes.items()
        },
    }
    rows = {
        label: time_implementations(implementations) for label, implementations in cases.items()
    }
    stacks = {
        name: make_stack_gradient(dropout_class, 24)
        for name, dropout_class in linen_classes.items()
    }
    stacks["no dropout"] = make_stack_gradient(nn.Dropout, 24, 0.0)
    stacks["scheduled"] = make_stack_gradient(
        jaxdrop.linen.Dropout, 24, optax.linear_schedule(0, RATE, 5)
    )
    times = time_implementations(
        {name: make_jitted_call(*call) for name, call in stacks.items()}, 15
    )
    scheduled_seconds = times.pop("scheduled")
    rows["24 layers of 128 x 512, grad"] = times
    rows["the same, our rate scheduled"] = {**times, "jaxdrop": scheduled_seconds}
    rows["compiling 48 layers, grad"] = {
        name: measure_compile_seconds(*make_stack_gradient(dropout_class, 48))
        for name, dropout_class in linen_classes.items()
    }
    print_table("Overheads", rows)
