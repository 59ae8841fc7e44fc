"""Attention against Flax, cuDNN and PyTorch: forward with backward, at rate 0.1."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import jaxdrop
from benchmarks.timing import (
    ON_GPU,
    get_temp_size_in_mib,
    make_jitted_call,
    make_random_array,
    print_table,
    time_implementations,
    to_torch,
    torch,
)

RATE = 0.1
DTYPE = "bfloat16" if ON_GPU else "float32"
# (B, H, T, D, causal). The GPU kernels' tiles were tuned on the first two only.
GPU_SHAPES = [
    (16, 12, 1024, 64, True),
    (4, 16, 4096, 128, True),
    (64, 12, 197, 64, False),
    (32, 16, 577, 80, False),
    (8, 12, 2000, 96, True),
    (8, 16, 2000, 32, False),
]
CPU_SHAPES = [
    (1, 8, 1024, 64, True),
    (1, 4, 2048, 64, True),
    (8, 8, 64, 64, True),
    (8, 6, 197, 32, False),
    (2, 4, 577, 80, False),
    (1, 4, 2000, 96, False),
]


def apply_jaxdrop_attention(
    key: Array, q: Array, k: Array, v: Array, is_causal: bool, rate: float = RATE
) -> Array:
    return jaxdrop.attention(key, q, k, v, rate, is_causal=is_causal)


def adapt_flax_attention(
    function: Callable[..., Array], broadcast_dropout: bool
) -> Callable[..., Array]:
    """Returns attention as Flax's modules call it, with causality as an explicit mask."""

    def attend(key: Array, q: Array, k: Array, v: Array, is_causal: bool) -> Array:
        mask = nn.make_causal_mask(q[:, :, 0, 0]) if is_causal else None
        return function(q, k, v, None, mask, broadcast_dropout, key, RATE)

    return attend


def apply_cudnn_attention(
    key: Array, q: Array, k: Array, v: Array, is_causal: bool, rate: float = RATE
) -> Array:
    # JAX exposes cuDNN's dropout only through this private function, with a static seed.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    mask_type = MaskType.CAUSAL if is_causal else MaskType.NO_MASK
    scale = q.shape[-1] ** -0.5
    return dot_product_attention(q, k, v, scale=scale, mask_type=mask_type, dropout_rate=rate)


def make_forward_backward(function: Callable[..., Array], is_causal: bool) -> Callable[..., Any]:
    def call(key: Array, q: Array, k: Array, v: Array, cotangent: Array) -> Any:
        output, vjp_fn = jax.vjp(functools.partial(function, key, is_causal=is_causal), q, k, v)
        return output, vjp_fn(cotangent)

    return call


def time_attention_shape(
    batch_size: int, num_heads: int, length: int, head_dim: int, is_causal: bool
) -> dict[str, float]:
    arrays = [
        make_random_array((batch_size, length, num_heads, head_dim), DTYPE, seed)
        for seed in range(4)
    ]
    functions = {
        "jaxdrop": apply_jaxdrop_attention,
        "attention_fn, shared mask": adapt_flax_attention(
            jaxdrop.linen.attention_fn, broadcast_dropout=True
        ),
        "Flax": adapt_flax_attention(nn.dot_product_attention, broadcast_dropout=False),
        "Flax, shared mask": adapt_flax_attention(nn.dot_product_attention, broadcast_dropout=True),
    }
    if ON_GPU and length % 2 == 0:  # JAX rejects odd lengths for cuDNN.
        functions["cuDNN"] = apply_cudnn_attention
        functions["cuDNN, rate 0"] = functools.partial(apply_cudnn_attention, rate=0.0)
        functions["jaxdrop, rate 0"] = functools.partial(apply_jaxdrop_attention, rate=0.0)
    implementations = {
        name: make_jitted_call(
            make_forward_backward(function, is_causal), jax.random.key(0), *arrays
        )
        for name, function in functions.items()
    }
    if torch:
        *inputs, cotangent = (to_torch(x).transpose(1, 2).requires_grad_() for x in arrays)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        implementations["PyTorch"] = lambda: torch.autograd.grad(
            sdpa(*inputs, dropout_p=RATE, is_causal=is_causal), inputs, cotangent
        )
    return time_implementations(implementations, round_count=5)


# (B, T, S, H, D, mask), for the XLA back end. All sequences are short.
COMMON_SHAPES = [
    (16, 257, 257, 6, 64, None),
    (8, 384, 384, 12, 64, None),
    (8, 197, 197, 12, 64, None),
    (6, 320, 320, 8, 48, "causal"),
    (4, 512, 512, 8, 64, "padding"),
    (8, 64, 64, 8, 64, "causal"),
    (4, 77, 600, 8, 40, None),
    (8, 1, 1024, 8, 64, "padding"),
]


def time_common_shape(shape: tuple[Any, ...], dtype: str, is_training: bool) -> dict[str, float]:
    """Times `attention_fn` and Flax's function with their defaults, which broadcast the mask."""
    batch_size, query_length, key_length, num_heads, head_dim, mask_kind = shape
    lengths = query_length, key_length, key_length, query_length
    arrays = [
        make_random_array((batch_size, n, num_heads, head_dim), dtype, seed)
        for seed, n in enumerate(lengths)
    ]
    masks = {
        "causal": jnp.tri(query_length, key_length),
        "padding": jnp.arange(key_length)[None] < 0.8 * key_length,
    }
    mask = (
        None
        if mask_kind is None
        else jnp.tile(masks[mask_kind], (batch_size, 1, 1, 1)).astype(bool)
    )

    def make_implementation(function: Callable[..., Array]) -> Callable[[], Any]:
        def call(key: Array, mask: Any, q: Array, k: Array, v: Array, cotangent: Array) -> Any:
            if not is_training:
                return function(q, k, v, mask=mask)
            attend = functools.partial(function, mask=mask, dropout_rng=key, dropout_rate=RATE)
            output, vjp_fn = jax.vjp(attend, q, k, v)
            return output, vjp_fn(cotangent)

        return make_jitted_call(call, jax.random.key(0), mask, *arrays)

    functions = {"jaxdrop": jaxdrop.linen.attention_fn, "Flax": nn.dot_product_attention}
    functions |= {} if is_training else {"jax.nn": jax.nn.dot_product_attention}
    implementations = {name: make_implementation(function) for name, function in functions.items()}
    if torch and not ON_GPU and dtype == "float32":
        *inputs, cotangent = (
            to_torch(x).transpose(1, 2).requires_grad_(is_training) for x in arrays
        )
        sdpa = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            *inputs,
            attn_mask=None if mask is None else to_torch(mask),
        )
        forward_backward = lambda: torch.autograd.grad(sdpa(), inputs, cotangent)  # noqa: E731
        implementations["PyTorch, no dropout"] = forward_backward if is_training else sdpa
    return time_implementations(implementations, round_count=5)


def benchmark_common_shapes() -> None:
    for dtype in ("float32", "bfloat16"):
        for is_training in (True, False):
            rows = {
                "B{} T{} S{} H{} D{}, mask {}".format(*shape): time_common_shape(
                    shape, dtype, is_training
                )
                for shape in COMMON_SHAPES
            }
            print_table(f"{'Training' if is_training else 'Evaluation'}, {dtype}", rows)


def benchmark_options() -> None:
    """Prints each option's time and temporary memory relative to causal attention without it."""

    def make_option_cases(length: int, num_heads: int) -> dict[str, dict[str, Any]]:
        segment_ids = jnp.arange(length)[None] * 10 // length
        return {
            "none": {},
            "one document": {"segment_ids": 0 * segment_ids},
            "ten documents": {"segment_ids": segment_ids},
            "prefix_lengths": {"prefix_lengths": jnp.array([16])},
            "query_offset": {"query_offset": jnp.array([0])},
            "logits_soft_cap": {"logits_soft_cap": 50.0},
            "relative_bias, learned": {
                "relative_bias": make_random_array((num_heads, 2 * length - 1))
            },
            "return_residual": {"return_residual": True},
        }

    def make_gradient_call(case: dict[str, Any], length: int, num_heads: int) -> tuple[Any, ...]:
        arrays = {name: x for name, x in case.items() if isinstance(x, Array)}

        def compute_loss(q: Array, k: Array, v: Array, arrays: dict[str, Array]) -> Array:
            kwargs = case | arrays | {"is_causal": True}
            results = jaxdrop.attention(jax.random.key(0), q, k, v, RATE, **kwargs)
            return sum(jnp.sum(x.astype("float32") ** 2) for x in jax.tree.leaves(results))

        inputs = [make_random_array((1, length, num_heads, 64), DTYPE, seed) for seed in range(3)]
        return jax.grad(compute_loss, (0, 1, 2, 3), allow_int=True), *inputs, arrays

    num_heads = 16 if ON_GPU else 4
    times = time_implementations(
        {
            name: make_jitted_call(*make_gradient_call(case, 4000, num_heads))
            for name, case in make_option_cases(4000, num_heads).items()
        },
        5,
    )
    temp_sizes = {
        name: get_temp_size_in_mib(*make_gradient_call(case, 16384, num_heads))
        for name, case in make_option_cases(16384, num_heads).items()
    }
    print(f"\n| Causal, H{num_heads} D64 | Time at T4000 | Temporaries at T16384 |\n|---|---|---|")
    for name in times:
        time_ratio = times[name] / times["none"]
        print(f"| {name} | {time_ratio:.2f} | {temp_sizes[name] / temp_sizes['none']:.2f} |")


def benchmark_attention() -> None:
    rows = {
        "B{} H{} T{} D{}".format(*shape) + ", causal" * shape[-1]: time_attention_shape(*shape)
        for shape in (GPU_SHAPES if ON_GPU else CPU_SHAPES)
    }
    print_table(f"Attention, {DTYPE}", rows)
    short_sequence_mib, long_sequence_mib = (
        get_temp_size_in_mib(
            make_forward_backward(apply_jaxdrop_attention, is_causal=True),
            jax.random.key(0),
            *[jax.ShapeDtypeStruct((1, length, 12, 64), jnp.dtype(DTYPE))] * 4,
        )
        for length in (2048, 16384)
    )
    print(
        f"\nTemporaries, B1 H12 D64: {short_sequence_mib:.1f} MiB at T2048, "
        f"{long_sequence_mib:.1f} MiB at T16384"
    )
