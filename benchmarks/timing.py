"""Times implementations round-robin, so that system noise affects all equally. Prints tables."""

import functools
import importlib.util
import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

ON_GPU = jax.default_backend() == "gpu"
torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

_COMPILE_EXECUTOR = ThreadPoolExecutor(os.cpu_count())
_PENDING_COMPILATIONS: list[Future] = []

Implementations = Mapping[str, Callable[[], Any]]


def time_implementations(
    implementations: Implementations, round_count: int = 7, round_seconds: float = 0.02
) -> dict[str, float]:
    """Returns each implementation's seconds per call, as the minimum over `round_count` rounds."""
    while _PENDING_COMPILATIONS:
        _PENDING_COMPILATIONS.pop().result()
    call_counts = {
        name: max(1, round(round_seconds / _measure_call_seconds(call, 1)))
        for name, call in implementations.items()
    }
    rounds = [
        {
            name: _measure_call_seconds(call, call_counts[name])
            for name, call in implementations.items()
        }
        for _ in range(round_count)
    ]
    return {name: min(round_times[name] for round_times in rounds) for name in implementations}


def _measure_call_seconds(call: Callable[[], Any], call_count: int) -> float:
    _synchronize(call())  # Warm-up: evicts the previous implementation's data from the caches.
    # GPU calls are dispatched asynchronously, as in training. CPU calls block, to reuse memory.
    start = time.perf_counter()
    for _ in range(call_count - 1):
        call() if ON_GPU else jax.block_until_ready(call())
    _synchronize(call())
    return (time.perf_counter() - start) / call_count


def _synchronize(result: Any) -> None:
    jax.block_until_ready(result)
    if ON_GPU and torch:
        torch.cuda.synchronize()


def make_jitted_call(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """Returns a call of `function` under `jax.jit`, and compiles it in a background thread."""
    function = jax.jit(function)
    _PENDING_COMPILATIONS.append(_COMPILE_EXECUTOR.submit(function.lower(*arguments).compile))
    return functools.partial(function, *arguments)


def measure_compile_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the time to trace, lower and compile a function with empty caches."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(function).lower(*arguments).compile()
    return time.perf_counter() - start


def make_random_array(shape: tuple[int, ...], dtype: Any = "float32", seed: int = 0) -> jax.Array:
    """Returns normally distributed data, since a GPU runs unrealistically fast on zeros."""
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


def to_torch(x: jax.Array) -> Any:
    """Returns a PyTorch copy of an array, on the same kind of device."""
    return torch.from_dlpack(x).clone()


def get_temp_size_in_mib(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the size of the compiled function's temporary buffers."""
    analysis = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return analysis.temp_size_in_bytes / 2**20


def compute_geometric_means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns each implementation's geometric mean over the rows."""
    rows = list(rows)
    return {name: float(np.exp(np.mean([np.log(row[name]) for row in rows]))) for name in rows[0]}


def print_table(title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
    """Prints a Markdown table: jaxdrop's time, and each baseline's as a multiple of it."""
    baseline_names = list(
        dict.fromkeys(name for row in rows.values() for name in row if name != "jaxdrop")
    )
    lines = [[title, "jaxdrop, ms", *baseline_names], ["---"] * (len(baseline_names) + 2)]
    for label, row in rows.items():
        jaxdrop_seconds = row["jaxdrop"]
        ratios = [
            f"{row[name] / jaxdrop_seconds:.2f}x" if name in row else "" for name in baseline_names
        ]
        lines.append([label, f"{jaxdrop_seconds * 1e3:.4g}", *ratios])
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
