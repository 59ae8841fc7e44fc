"""Each variant's forward pass against one multiply, a `jax.random` baseline and PyTorch."""

from typing import Any

import jax

import jaxdrop
from benchmarks import baselines
from benchmarks.dropout import RATE, multiply_by_constant
from benchmarks.timing import (
    ON_GPU,
    make_jitted_call,
    make_random_array,
    measure_compile_seconds,
    print_table,
    time_implementations,
    to_torch,
    torch,
)

SHAPE = (256, 56, 56, 256) if ON_GPU else (32, 28, 28, 128)


def make_pytorch_call(name: str, x: Any) -> Any:
    """Returns a call of PyTorch's implementation of the variant `name`, or None."""
    functional = torch.nn.functional
    return {
        "dropout": lambda: functional.dropout(x, RATE),
        "alpha_dropout": lambda: functional.alpha_dropout(x, RATE, training=True),
        "spatial_dropout": lambda: functional.dropout2d(x.permute(0, 3, 1, 2), RATE),
        "gaussian_noise": lambda: torch.add(x, torch.randn_like(x), alpha=RATE),
    }.get(name)


def benchmark_variants() -> None:
    key, philox_key = jax.random.key(0), jax.random.key(0, impl="philox2x32")
    for dtype in ("float32", "bfloat16"):
        x, rows = make_random_array(SHAPE, dtype), {}
        for name, pair in baselines.VARIANT_PAIRS.items():
            jaxdrop_fn, baseline_fn = (lambda key, x, f=f: f(key, x, RATE) for f in pair[:2])
            rows[name] = {
                "jaxdrop": make_jitted_call(jaxdrop_fn, key, x),
                "multiply": make_jitted_call(multiply_by_constant, key, x),
                "jax.random": make_jitted_call(baseline_fn, key, x),
                "with philox": make_jitted_call(baseline_fn, philox_key, x),
            }
            if torch and (pytorch_call := make_pytorch_call(name, to_torch(x))):
                rows[name]["PyTorch"] = pytorch_call
        print_table(
            f"{SHAPE}, {dtype}",
            {name: time_implementations(row, round_count=5) for name, row in rows.items()},
        )

    def apply_dropout_per_leaf(key: jax.Array, leaves: list[jax.Array]) -> list[jax.Array]:
        keys = jax.random.split(key, len(leaves))
        return [baselines.dropout(k, leaf, RATE) for k, leaf in zip(keys, leaves, strict=True)]

    tree = [jax.ShapeDtypeStruct((64 + i % 8, 256), "float32") for i in range(200)]
    functions = {
        "jaxdrop": lambda key, tree: jaxdrop.drop_connect(key, tree, RATE).output,
        "jax.random": apply_dropout_per_leaf,
    }
    times = {
        name: measure_compile_seconds(function, key, tree) for name, function in functions.items()
    }
    print_table("Compiling", {"drop_connect, 200 leaves": times})
