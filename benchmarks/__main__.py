"""Runs the benchmarks. A baseline's entry is its time divided by jaxdrop's."""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave GPU memory for PyTorch.
# Otherwise PyTorch's idle threads spin and slow the implementation that is timed next.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import flax
import jax

from benchmarks import accelerate, attention, dropout, skipping, steps, sweep, transformer, variants
from benchmarks.timing import torch

SUITES = {
    "arrays": dropout.benchmark_arrays,
    "overheads": dropout.benchmark_overheads,
    "attention": attention.benchmark_attention,
    "common": attention.benchmark_common_shapes,
    "options": attention.benchmark_options,
    "transformer": transformer.benchmark_transformer,
    "accelerate": accelerate.benchmark_accelerate,
    "accelerate-compiling": accelerate.benchmark_accelerate_compilation,
    "variants": variants.benchmark_variants,
    "skipping": skipping.benchmark_skipping,
    "skipping-rates": skipping.benchmark_skipping_rates,
    "steps": steps.benchmark_training_steps,
    "sweep": sweep.run_sweep,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default, all")
selected_suites = parser.parse_args().suites or list(SUITES)
if unknown_suites := set(selected_suites) - set(SUITES):
    parser.error(f"no suite is named {', '.join(unknown_suites)}; choose from {', '.join(SUITES)}")

print(
    f"{jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores, jax {jax.__version__}, "
    f"Flax {flax.__version__}, PyTorch {torch.__version__ if torch else 'not installed'}"
)
for suite in selected_suites:
    SUITES[suite]()
