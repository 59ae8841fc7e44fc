"""`stochastic_depth` against `drop_path`, forward and backward, over scanned transformer blocks."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxdrop
from benchmarks.timing import ON_GPU, make_random_array, time_implementations

HIDDEN_SIZE, NUM_HEADS = 768, 12
BATCH_SIZE, SEQUENCE_LENGTH, NUM_LAYERS = (160, 197, 12) if ON_GPU else (20, 48, 3)
DTYPE = "bfloat16" if ON_GPU else "float32"

Weights = dict[str, Array]


class Case(NamedTuple):
    rate: float = 0.4
    is_rate_traced: bool = False
    checkpoint: bool = False
    batch_size: int = BATCH_SIZE
    batch_axis: int | None = 0
    num_layers: int = NUM_LAYERS


def apply_block(weights: Weights, x: Array) -> Array:
    """Returns the residual branch of a transformer block."""
    qkv = (jax.nn.standardize(x) @ weights["qkv"]).reshape(*x.shape[:2], 3, NUM_HEADS, -1)
    attention_output = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2)).reshape(x.shape)
    attention_output = attention_output @ weights["out"]
    hidden = jax.nn.gelu(jax.nn.standardize(x + attention_output) @ weights["up"])
    return attention_output + hidden @ weights["down"]


def apply_drop_path(key: Array, branch: Any, x: Array, rate: Any, batch_axis: int | None) -> Any:
    output, mask = jaxdrop.drop_path(key, branch(x), rate, batch_axis=batch_axis)
    return x + output, mask


def make_loss_and_grad(residual_fn: Callable[..., Any], case: Case) -> Callable[..., Any]:
    def compute_loss(weights: Any, x: Array, keys: Array, rate: Array) -> tuple[Array, Array]:
        def apply_layer(x: Array, weights_and_key: tuple[Weights, Array]) -> tuple[Array, Array]:
            branch = functools.partial(apply_block, weights_and_key[0])
            layer_rate = rate if case.is_rate_traced else case.rate
            return tuple(
                residual_fn(weights_and_key[1], branch, x, layer_rate, batch_axis=case.batch_axis)
            )

        step = jax.checkpoint(apply_layer) if case.checkpoint else apply_layer
        x, masks = lax.scan(step, x, (weights, keys))
        return jnp.mean(x**2), masks.mean()

    return jax.value_and_grad(compute_loss, (0, 1), has_aux=True)


def make_arguments(case: Case) -> tuple[Any, ...]:
    shape_factors = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {
        name: make_random_array(
            (case.num_layers, input_factor * HIDDEN_SIZE, output_factor * HIDDEN_SIZE), DTYPE, seed
        )
        * 0.02
        for seed, (name, (input_factor, output_factor)) in enumerate(shape_factors.items())
    }
    keys = jax.random.split(jax.random.key(0), case.num_layers)
    return (
        weights,
        make_random_array((case.batch_size, SEQUENCE_LENGTH, HIDDEN_SIZE), DTYPE),
        keys,
        jnp.float32(case.rate),
    )


@functools.cache
def compile_step(residual_fn: Callable[..., Any], case: Case) -> tuple[Any, float]:
    """Returns the executable, and the seconds that tracing and compiling it took."""
    inputs, start = jax.block_until_ready(make_arguments(case)), time.perf_counter()
    executable = jax.jit(make_loss_and_grad(residual_fn, case)).lower(*inputs).compile()
    return executable, time.perf_counter() - start


def print_case_table(title: str, cases: dict[str, Case]) -> None:
    print(f"\n| {title} | Kept | drop_path, ms | Faster by | Temporaries, MiB | Compiling, s |")
    print("|---|---|---|---|---|---|")
    for label, case in cases.items():
        inputs = make_arguments(case)
        compiled_case = case._replace(rate=0.0) if case.is_rate_traced else case
        residual_fns = apply_drop_path, jaxdrop.stochastic_depth
        executables, compile_seconds = zip(
            *(compile_step(residual_fn, compiled_case) for residual_fn in residual_fns), strict=True
        )
        calls = {str(i): functools.partial(f, *inputs) for i, f in enumerate(executables)}
        drop_path_seconds, skipping_seconds = time_implementations(calls, round_count=3).values()
        drop_path_mib, skipping_mib = (
            f.memory_analysis().temp_size_in_bytes / 2**20 for f in executables
        )
        kept_fraction = float(executables[1](*inputs)[0][1])
        print(
            f"| {label} | {kept_fraction:.0%} | {drop_path_seconds * 1e3:.0f} "
            f"| {drop_path_seconds / skipping_seconds:.2f} "
            f"| {drop_path_mib:.0f} to {skipping_mib:.0f} ({skipping_mib / drop_path_mib:.2f}) "
            f"| {compile_seconds[0]:.1f} to {compile_seconds[1]:.1f} |",
            flush=True,
        )


def benchmark_skipping() -> None:
    """Prints the time and memory that skipping saves at a high rate."""
    layer_drop_case = Case(batch_size=BATCH_SIZE // 2, batch_axis=None, num_layers=2 * NUM_LAYERS)
    cases = {
        "Static rate": Case(),
        "Traced rate": Case(is_rate_traced=True),
        "Traced rate, `checkpoint`": Case(is_rate_traced=True, checkpoint=True),
        "Whole layers": layer_drop_case,
        "Whole layers, with none dropped": layer_drop_case._replace(rate=1e-6),
    }
    print_case_table(f"Batch {BATCH_SIZE}, rate 0.4", cases)


def benchmark_skipping_rates() -> None:
    """Prints the overhead and speedup of skipping at small batch sizes, from low to high rates."""
    configurations = {"static": {}, "traced": {"is_rate_traced": True}}
    configurations["traced, `checkpoint`"] = {"is_rate_traced": True, "checkpoint": True}
    for batch_size in (1, BATCH_SIZE // 4):
        for label, options in configurations.items():
            rates = (0.05, 0.3, 0.9)
            cases = {str(rate): Case(rate, batch_size=batch_size, **options) for rate in rates}
            print_case_table(f"Batch {batch_size}, {label}", cases)
