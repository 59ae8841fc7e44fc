"""Utilities shared by several test files."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

PRNG_IMPLEMENTATIONS = (
    "threefry2x32",
    "threefry4x32",
    "philox2x32",
    "philox4x32",
    "rbg",
    "unsafe_rbg",
)


def make_key(seed=0):
    return jax.random.key(seed)


def make_data(shape, dtype=np.float32, seed=0):
    """Returns standard normal data of `shape` and `dtype`, generated from `seed`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        x = x + 1j * rng.normal(size=shape)
    return jnp.asarray(np.asarray(x).astype(dtype))


def to_double_precision(x):
    """Returns `x` as a NumPy array, in double precision if it is floating or complex."""
    x = np.asarray(x)
    return x if x.dtype.kind in "biu" else x.astype(complex if x.dtype.kind == "c" else float)


def assert_close(actual, expected, tolerance=2e-6):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        np.testing.assert_allclose(
            to_double_precision(a), to_double_precision(e), tolerance, tolerance, equal_nan=False
        )


def assert_same(actual, expected):
    assert_close(actual, expected, 0)


def make_cpu_mesh(kind):
    """Returns a 2 x 2 mesh of CPU devices with "Auto" or "Explicit" axes."""
    types = (getattr(AxisType, kind),) * 2
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=types, devices=jax.devices("cpu"))


def find_collectives(compiled):
    pattern = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


def get_temp_size_in_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def record_compilations():
    """Yields a list to which the duration of each compilation is appended."""
    durations = []

    def record_event(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
