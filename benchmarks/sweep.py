"""Every function and module in each execution mode, on shapes that were not used for tuning.

Shape, dtype and rate type cycle from row to row. The baseline runs with its fastest PRNG
implementation. Sharding uses all devices: to get several on a CPU, set JAX_NUM_CPU_DEVICES.
"""

import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from benchmarks import baseline_functions, baseline_modules, baselines
from benchmarks.execution_modes import (
    EXECUTION_MODES,
    FORWARD_EXECUTION_MODES,
    Program,
    make_benchmark_call,
)
from benchmarks.frameworks import LinenAdapter, NnxAdapter, evaluate_rate
from benchmarks.timing import (
    Implementations,
    compute_geometric_means,
    make_jitted_call,
    make_random_array,
    print_table,
    time_implementations,
)

SHAPES = [
    (1012,),
    (36, 29),
    (300_004,),
    (100_004, 3),
    (12, 127, 131),
    (4, 31, 37, 3),
    (20, 53, 47, 61),
    (4, 11, 13, 17, 19),
    (28, 257, 509),
]
SEQUENCE_SHAPES = [(20, 23, 72), (12, 50, 136), (36, 17, 104)]
SCHEDULE = optax.linear_schedule(0.0, 0.2, 10)
MIN_SPEEDUP = 0.97
RETRY_SPEEDUP = 1.1  # A row under this is timed again, for longer and with both PRNGs,
MAX_RETRY_SECONDS = 0.5  # unless a call takes this many seconds.
COMPILE_BATCH_SIZE = 8
JAXDROP, BASELINE = "jaxdrop", "fastest peer"

# Stochastic depth compiles slowly at a traced rate, which the `skipping` suites time.
_STATIC_RATE_TARGETS = ("token_dropout", "stochastic_depth", "StochasticDepth")
_FORWARD_ONLY_TARGETS = ("keep_mask", "word_dropout", "attention_keep_mask", "mc.", "sampler")


class BenchmarkTarget(NamedTuple):
    """One function or module."""

    name: str
    group: str
    build: Callable[[bool, Any, Array, Array], Program]  # (use_jaxdrop, rate, key, x)
    shapes: list[tuple[int, ...]]
    accepts_schedule: bool
    is_forward_only: bool


class Row(NamedTuple):
    target: BenchmarkTarget
    execution_mode: str
    shape: tuple[int, ...]
    dtype: str
    rate: Any

    def __str__(self) -> str:
        label = f"{self.target.name}, {self.execution_mode}, {self.shape}, {self.dtype}"
        return label + ", scheduled" * callable(self.rate)


def _build_function_program(
    pair: baselines.FunctionPair, use_jaxdrop: bool, rate: Any, key: Array, x: Array
) -> Program:
    function = pair.jaxdrop_fn if use_jaxdrop else pair.baseline_fn
    return Program(lambda key, parameters, x, step: function(key, x, evaluate_rate(rate, step)))


def _build_module_program(
    adapter_class: type, build: Any, use_jaxdrop: bool, rate: Any, key: Array, x: Array
) -> Program:
    return build(adapter_class(key, x), use_jaxdrop, rate)


def iter_targets() -> Iterator[BenchmarkTarget]:
    array_pairs = baselines.VARIANT_PAIRS | baseline_functions.ARRAY_PAIRS

    def get_target_options(name: str) -> tuple[list[tuple[int, ...]], bool, bool]:
        pair = array_pairs.get(name)
        shapes = (
            [shape for shape in SHAPES if len(shape) in pair.ranks] if pair else SEQUENCE_SHAPES
        )
        is_static = name in _STATIC_RATE_TARGETS or name in baseline_modules.MODELS
        return shapes, not is_static, name.startswith(_FORWARD_ONLY_TARGETS)

    for name, pair in (array_pairs | baseline_functions.SEQUENCE_PAIRS).items():
        yield BenchmarkTarget(
            name,
            "functions",
            functools.partial(_build_function_program, pair),
            *get_target_options(name),
        )
    modules = baseline_modules.LAYERS | baseline_modules.WRAPPERS | baseline_modules.MODELS
    for (name, build), adapter_class in itertools.product(
        modules.items(), (LinenAdapter, NnxAdapter)
    ):
        is_layer = name in baseline_modules.LAYERS
        label = f"{adapter_class.name} {baseline_modules.to_class_name(name) if is_layer else name}"
        build_program = functools.partial(_build_module_program, adapter_class, build)
        yield BenchmarkTarget(label, adapter_class.name, build_program, *get_target_options(name))


def iter_rows() -> Iterator[Row]:
    row_counter = itertools.count()
    for target_index, target in enumerate(iter_targets()):
        for mode_index, execution_mode in enumerate(
            FORWARD_EXECUTION_MODES if target.is_forward_only else EXECUTION_MODES, target_index
        ):
            index = next(row_counter)
            rate = SCHEDULE if index // 2 % 2 and target.accepts_schedule else 0.1
            shape = target.shapes[(mode_index + target_index) % len(target.shapes)]
            yield Row(target, execution_mode, shape, ("float32", "bfloat16")[index % 2], rate)


def _make_implementation(row: Row, label: str, key_impl: str, x: Array) -> Callable[[], Any]:
    key = jax.random.key(0, impl=key_impl)
    program = row.target.build(label == JAXDROP, row.rate, key, x)
    transform = (FORWARD_EXECUTION_MODES if row.target.is_forward_only else EXECUTION_MODES)[
        row.execution_mode
    ]
    return make_benchmark_call(program, row.execution_mode, transform, key, x)


def _make_implementations(row: Row, is_retry: bool) -> dict[str, Callable[[], Any]]:
    """Returns jaxdrop with threefry and the baseline with its fastest PRNG, swapped on a retry."""
    # JAX 0.10 cannot shard philox.
    fastest_key_impl = "rbg" if row.execution_mode == "sharded" else "philox2x32"
    key_impls = ["threefry2x32", fastest_key_impl]
    x = make_random_array(row.shape, row.dtype)
    pairs = zip((JAXDROP, BASELINE), key_impls[::-1] if is_retry else key_impls, strict=True)
    return {
        f"{label} {key_impl}": _make_implementation(row, label, key_impl, x)
        for label, key_impl in pairs
    }


def time_rows(batch: Sequence[Row]) -> Iterator[tuple[Row, dict[str, float]]]:
    """Times a batch of rows, whose programs compile concurrently."""

    def measure_best_times(
        implementations: Implementations, round_count: int, round_seconds: float
    ) -> dict[str, float]:
        times = time_implementations(implementations, round_count, round_seconds).items()
        return {
            label: min(t for n, t in times if n.startswith(label)) for label in (JAXDROP, BASELINE)
        }

    for row, implementations in [(row, _make_implementations(row, False)) for row in batch]:
        times = measure_best_times(implementations, 2, 0.005)
        if compute_speedup(times) < RETRY_SPEEDUP and times[JAXDROP] < MAX_RETRY_SECONDS:
            times = measure_best_times(implementations | _make_implementations(row, True), 11, 0.02)
        yield row, times


def compute_speedup(times: dict[str, float]) -> float:
    return times[BASELINE] / times[JAXDROP]


def measure_import_seconds(module: str) -> float:
    program = (
        f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))


def run_sweep() -> None:
    all_rows = list(iter_rows())
    results = [
        result
        for i in range(0, len(all_rows), COMPILE_BATCH_SIZE)
        for result in time_rows(all_rows[i : i + COMPILE_BATCH_SIZE])
    ]
    results.sort(key=lambda result: compute_speedup(result[1]))
    slow_rows = {str(row): times for row, times in results if compute_speedup(times) < MIN_SPEEDUP}
    print_table(f"The {len(slow_rows)} of {len(results)} rows under {MIN_SPEEDUP}", slow_rows)
    means = {
        label: compute_geometric_means(
            t for row, t in results if label in (row.execution_mode, row.target.group)
        )
        for label in (*EXECUTION_MODES, "functions", "linen", "nnx")
    }
    print_table("Geometric means", means)

    function = baselines.VARIANT_PAIRS["dropout"].jaxdrop_fn
    sizes = {"jaxdrop": 10**8, "a tenth of the data": 10**7}
    scaling = time_implementations(
        {
            name: make_jitted_call(
                function, jax.random.key(0), make_random_array((size // 1000, 1000)), 0.1
            )
            for name, size in sizes.items()
        }
    )
    imports = {name: measure_import_seconds(name) for name in ("jaxdrop", "jax")}
    print_table("Scaling and import", {"100 million elements": scaling, "import": imports})
