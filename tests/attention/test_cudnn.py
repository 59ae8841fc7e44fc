"""The cuDNN back end, with a mock of the library, so that all of JAX's code around it runs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir
from scipy.special import logsumexp

import jaxdrop
from jaxdrop._attention.backends import device, table
from jaxdrop._attention.backends.xla import XLA
from tests.attention.reference import (
    ON_GPU,
    assert_close_in_norm,
    attend_reference,
    compute_output_and_gradients,
    make_qkv,
)
from tests.helpers import make_cpu_mesh, make_key

pytestmark = [pytest.mark.lenient, pytest.mark.skipif(ON_GPU, reason="The real library is tested.")]


def compute_logits(q, k, scale, mask_type):
    scores = scale * jnp.einsum("bthd,bshd->bhts", q, k.repeat(q.shape[2] // k.shape[2], 2))
    is_causal = mask_type == cudnn.MaskType.CAUSAL
    return jnp.where(np.tri(*scores.shape[2:], dtype=bool), scores, -1e30) if is_causal else scores


@pytest.fixture
def mock_cudnn(monkeypatch):
    """Lowers cuDNN's two primitives for the CPU. Yields a list that, if nonempty, logs calls."""
    calls = []

    def run_forward(q, k, v, *_, scale, mask_type, is_training, **options):
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
        scores = compute_logits(q, k, scale, mask_type)
        if calls:
            stats_type = jax.ShapeDtypeStruct(scores.shape[:3], np.float32)
            log_call = lambda x: calls.append("forward") or np.float32(logsumexp(x, -1))  # noqa: E731
            log_sum_exp = jax.pure_callback(log_call, stats_type, scores)
        else:
            log_sum_exp = jax.nn.logsumexp(scores, -1)
        weights = jnp.exp(scores - log_sum_exp[..., None])
        output = jnp.einsum("bhts,bshd->bthd", weights, v.repeat(q.shape[2] // v.shape[2], 2))
        return (output.astype(jnp.bfloat16), log_sum_exp)[: 1 + is_training]

    def run_backward(q, k, v, *others, scale, mask_type, **options):
        q, k, v, log_sum_exp, output, cotangent = (
            x.astype(np.float32) for x in (q, k, v, *others[-3:])
        )

        def compute_surrogate_loss(q, k, v):
            """Has attention's gradient only if `log_sum_exp` and `output` are correct."""
            weights = jnp.exp(compute_logits(q, k, scale, mask_type) - log_sum_exp[..., None])
            recomputed = jnp.einsum(
                "bhts,bshd->bthd", weights, v.repeat(q.shape[2] // v.shape[2], 2)
            )
            return jnp.sum(
                cotangent * (recomputed - output * weights.sum(-1).swapaxes(1, 2)[..., None])
            )

        return [
            x.astype(jnp.bfloat16) for x in jax.grad(compute_surrogate_loss, (0, 1, 2))(q, k, v)
        ]

    for primitive, function in (
        (cudnn._dot_product_attention_fwd_p, run_forward),
        (cudnn._dot_product_attention_bwd_p, run_backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(function), platform="cpu")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(device, "get_compute_capability", lambda: 9.0)
    # Lets the default selection pick cuDNN on the CPU.
    cpu_backend = dataclasses.replace(table.BACKENDS["cudnn"], platform=None)
    monkeypatch.setattr(table, "BACKENDS", {"cudnn": cpu_backend, "xla": XLA})
    jax.clear_caches()
    yield calls
    jax.clear_caches()


def attend(function, *arrays):
    return function(make_key(), *arrays, 0.0, is_causal=True)


CUDNN = functools.partial(jaxdrop.attention, implementation="cudnn")


def test_values_and_gradients(mock_cudnn):
    functions = (
        functools.partial(f, make_key(), rate=0.0, scale=0.7) for f in (CUDNN, attend_reference)
    )
    arrays = make_qkv(heads=4, kv_heads=2, dtype=jnp.bfloat16)
    assert_close_in_norm(
        *(compute_output_and_gradients(f, *arrays) for f in functions), jnp.bfloat16
    )


def test_the_forward_pass_runs_once_for_each_scanned_layer(mock_cudnn):
    def apply_layers(q, k, v):
        return lax.scan(lambda q, _: (attend(CUDNN, q, k, v), None), q, length=3)[0]

    mock_cudnn.append("on")
    jax.block_until_ready(compute_output_and_gradients(apply_layers, *make_qkv(dtype=jnp.bfloat16)))
    assert mock_cudnn.count("forward") == 3


@pytest.mark.parametrize("function", [jaxdrop.attention, CUDNN], ids=["default", "explicit"])
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("kv_heads", "q_spec", "kv_spec"),
    [
        (4, P(None, "a"), P(None, "a")),
        (2, P(None, None, ("a", "b")), P()),
        (1, P(None, None, "a"), P()),
        (4, P("a"), P()),
    ],
    ids=["length", "grouped", "one_key_head", "queries_only"],
)
def test_shardings_that_jax_rejects_for_cudnn(
    mock_cudnn, function, axis_type, kv_heads, q_spec, kv_spec
):
    arrays = make_qkv(queries=32, heads=4, kv_heads=kv_heads, dtype=jnp.bfloat16)
    expected = compute_output_and_gradients(functools.partial(attend, attend_reference), *arrays)
    with jax.set_mesh(make_cpu_mesh(axis_type)):
        sharded_arrays = jax.device_put(arrays, (q_spec, kv_spec, kv_spec))
        assert_close_in_norm(
            compute_output_and_gradients(functools.partial(attend, function), *sharded_arrays),
            expected,
            jnp.bfloat16,
        )


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_numpy_inputs_and_a_partly_manual_shard_map(mock_cudnn, axis_type):
    arrays, function = make_qkv(dtype=jnp.bfloat16), functools.partial(attend, CUDNN)
    expected = compute_output_and_gradients(functools.partial(attend, attend_reference), *arrays)
    with jax.set_mesh(make_cpu_mesh(axis_type)):
        assert_close_in_norm(
            compute_output_and_gradients(function, *map(np.asarray, arrays)), expected, jnp.bfloat16
        )
        mapped = jax.shard_map(function, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
        sharded_arrays = jax.device_put(arrays, P("a", None, "b"))
        assert_close_in_norm(
            compute_output_and_gradients(mapped, *sharded_arrays), expected, jnp.bfloat16
        )
