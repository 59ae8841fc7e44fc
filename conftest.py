"""Settings for the tests and the doctests."""

import importlib.util
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# On a GPU, workers share the memory, and tuning each small product would take most of the time.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--optimize",
        action="store_true",
        help="compile for the CPU with XLA's default optimizations, which doubles the test time",
    )
    parser.addoption(
        "--sample",
        type=int,
        metavar="OFFSET",
        help="run every third case of each test function, from this offset on, and at least one",
    )


@pytest.hookimpl(trylast=True)  # After the selection by markers.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (offset := config.getoption("--sample")) is None:
        return
    groups = itertools.groupby(items, lambda item: item.nodeid.partition("[")[0])
    groups = [list(cases) for _, cases in groups]
    items[:] = [case for cases in groups for case in cases[offset % len(cases) :: 3]]


def pytest_configure(config: pytest.Config) -> None:
    """Most tests compile much and compute little, so the CPU's code generator runs unoptimized."""
    if config.getoption("--optimize"):
        return
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):  # Later versions have removed the faster, older emitters.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Without Flax, leaves out the files that use it."""
    if importlib.util.find_spec("flax") or collection_path.suffix != ".py":
        return None
    text = collection_path.read_text(encoding="utf-8")
    needs_flax = {"_flax", "linen", "nnx"} & set(collection_path.parts)
    imports = r"^(from|import) (flax|transformers|benchmarks\.public_models)"
    return bool(needs_flax or re.search(imports, text, re.M)) or None


@pytest.fixture(autouse=True)
def _strict_promotion(request: pytest.FixtureRequest) -> Iterator[None]:
    """Forbids implicit dtype and rank promotion, except in tests marked `lenient`."""
    if request.node.get_closest_marker("lenient"):
        yield
    else:
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            yield
