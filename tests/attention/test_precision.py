"""The scale and its gradient, and the precision of the products."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdrop
from jaxdrop._attention.backends.triton import launch
from tests.attention.reference import (
    TRITON,
    assert_close_in_norm,
    attend_reference,
    check_against_reference,
    make_qkv,
)
from tests.helpers import make_cpu_mesh, make_key, record_compilations


@pytest.mark.parametrize("scale", [0.4, -0.4, 0.0])
@pytest.mark.parametrize("implementation", ["tiled", TRITON], indirect=True)
def test_a_traced_scale_has_a_gradient(implementation, scale):
    with jax.default_matmul_precision("highest"):  # The gradient is a sum that mostly cancels.
        check_against_reference(
            implementation, make_qkv(), scale=jnp.float32(scale), is_causal=True
        )


@pytest.mark.parametrize("scale", [0.0, 1e-35, 3e9])
def test_extreme_scales(implementation, scale):
    q, k, v = make_qkv()
    q = q / max(scale, 1)
    options = {"scale": scale, "mask": np.tri(70, k=-1) > 0}
    actual = jaxdrop.attention(make_key(), q, k, v, 0.3, implementation=implementation, **options)
    assert_close_in_norm(actual, attend_reference(make_key(), q, k, v, 0.3, **options))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_the_scale_gradient_accumulates_in_float32(implementation, dtype):
    q, k, v = make_qkv(2, 256, heads=2, head_dim=64, dtype=dtype)

    def compute_gradient(function):
        def compute_loss(scale):
            return jnp.sum(
                function(make_key(), q, k, 4 * v, 0.0, scale=scale).astype(np.float32) ** 2
            )

        return float(jax.jit(jax.grad(compute_loss))(0.25))

    expected = compute_gradient(attend_reference)
    assert expected > float(np.finfo(np.float16).max)
    attend = functools.partial(jaxdrop.attention, implementation=implementation)
    assert compute_gradient(attend) == pytest.approx(expected, rel=0.01)


def test_a_new_scale_does_not_recompile():
    attend = functools.partial(jaxdrop.attention, make_key(), *make_qkv(queries=7), 0.1)
    attend(scale=0.3), attend(scale=-0.3)
    with record_compilations() as recorded:
        attend(scale=0.4), attend(scale=2), attend(scale=np.float32(0.1)), attend(scale=-0.5)
    assert not recorded


def test_highest_precision(implementation):
    arrays = make_qkv()
    output = jaxdrop.attention(
        make_key(), *arrays, 0.3, precision="highest", implementation=implementation
    )
    np.testing.assert_allclose(output, attend_reference(make_key(), *arrays, 0.3), atol=1e-5)


def make_highest_precision_grad(implementation):
    def compute_loss(q):
        with jax.default_matmul_precision("highest"):
            return jaxdrop.attention(make_key(), q, q, q, 0.1, implementation=implementation).sum()

    return jax.jit(jax.grad(compute_loss))


def test_the_context_precision_applies_to_both_passes():
    text = make_highest_precision_grad("xla").lower(make_qkv()[0]).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert len(products) >= 6 and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.fixture
def precisions(triton, monkeypatch):
    """Records the precision of each kernel launch, without running the kernel."""
    recorded = []

    def record_launch(call):
        recorded.append(call.config.precision)
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in call.outputs.items()}

    monkeypatch.setattr(launch, "launch_kernel", record_launch)
    jax.clear_caches()
    yield recorded
    jax.clear_caches()


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_the_context_precision_applies_to_each_kernel_on_a_mesh(precisions, axis_type):
    q = jax.device_put(make_qkv()[0], jax.NamedSharding(make_cpu_mesh(axis_type), jax.P("a")))
    make_highest_precision_grad("triton").lower(q).compile()
    assert precisions == ["ieee"] * 3


def test_precision_aliases_match_xla(precisions):
    fast = [None, "default", "fastest", "bfloat16", "high", "bfloat16_3x", "tensorfloat32"]
    fast += ["TF32_TF32_F32", lax.DotAlgorithmPreset.TF32_TF32_F32, [lax.Precision.DEFAULT] * 2]
    exact = ["highest", "float32", "F32_F32_F32", ("default", "highest"), lax.Precision.HIGHEST]
    for aliases, expected in ((fast, "tf32"), (exact, "ieee")):
        for precision in aliases:
            jax.clear_caches()
            options = {"precision": precision, "implementation": "triton"}
            jax.jit(functools.partial(jaxdrop.attention, rate=0.0, **options)).lower(
                None, *make_qkv()
            )
            assert precisions.pop() == expected, precision
