"""Back end selection, cuDNN on a GPU, and argument errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from jaxdrop._attention.backends import device
from jaxdrop._attention.primitive import lowering
from jaxdrop._attention.problem import Residuals
from tests.attention.reference import (
    ON_GPU,
    assert_close_in_norm,
    attend_reference,
    compute_output_and_gradients,
    make_qkv,
)
from tests.helpers import make_key

gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(device, "get_compute_capability", lambda: 9.0)
    monkeypatch.setattr(device, "get_triton_unsupported_reason", lambda: None)


def test_default_backend_selection(hopper, monkeypatch):
    arrays = make_qkv(dtype=jnp.bfloat16)
    select_on_gpu = functools.partial(jaxdrop.attention_implementation, platform="gpu")
    assert select_on_gpu(*arrays, 0.1) == select_on_gpu(*arrays, lambda step: 0.0) == "triton"
    assert (
        select_on_gpu(*arrays, 0.0, is_causal=True)
        == select_on_gpu(*arrays, 0.1, deterministic=True)
        == "cudnn"
    )
    assert (
        select_on_gpu(*arrays, 0.0, mask=np.tri(70) > 0)
        == select_on_gpu(*make_qkv(), 0.0)
        == "triton"
    )
    assert select_on_gpu(*make_qkv(queries=71, dtype=jnp.bfloat16), 0.0) == "triton"
    assert (
        select_on_gpu(*make_qkv(head_dim=300), 0.1)
        == select_on_gpu(*arrays, 0.1, platform="tpu")
        == "xla"
    )
    assert (
        jaxdrop.attention_implementation(*jax.device_put(arrays, jax.devices("cpu")[0]), 0.1)
        == "xla"
    )
    monkeypatch.setattr(device, "get_compute_capability", lambda: 13.0)  # An untested architecture.
    assert select_on_gpu(*arrays, 0.1) == "xla"


@pytest.mark.parametrize(
    "option",
    [
        {"segment_ids": np.zeros(70, int)},
        {"prefix_lengths": 3, "is_causal": True},
        {"query_offset": 1, "is_causal": True},
        {"logits_soft_cap": 30},
        {"relative_bias": np.zeros((1, 139))},
        {"return_residual": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_cudnn_is_not_selected_for_unsupported_options(hopper, option):
    arrays = make_qkv(dtype=jnp.bfloat16)
    assert jaxdrop.attention_implementation(*arrays, 0.0, platform="gpu", **option) == "triton"
    with pytest.raises(ValueError, match=f"does not support {next(iter(option))}"):
        jaxdrop.attention(None, *arrays, 0.0, implementation="cudnn", **option)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((65535, 16, 2, 32), "cudnn"),
        ((65536, 16, 2, 32), "triton"),
        ((255, 256, 16, 2, 32), "cudnn"),
        ((256, 256, 16, 2, 32), "triton"),
        ((1, 16, 65536, 32), "triton"),
        ((2**16, 2**15, 2, 1, 8), "xla"),
    ],
)
def test_selection_respects_grid_limits_under_vmap(hopper, monkeypatch, shape, expected):
    def record_backend(backend, target, settings, operands):
        names.append(backend.name)
        return Residuals(operands.q)

    def attend(q):
        return jaxdrop.attention(None, q, q, q, 0.0)

    names = []
    monkeypatch.setattr(lowering, "run_backend", record_backend)
    function = jax.jit(jax.vmap(attend) if len(shape) > 4 else attend)
    function.trace(jax.ShapeDtypeStruct(shape, jnp.bfloat16)).lower(lowering_platforms=("cuda",))
    assert names == [expected]


def test_a_kernel_is_not_selected_for_an_unsupported_precision(hopper):
    def select_for(dtype, precision):
        arrays = make_qkv(dtype=dtype)
        return jaxdrop.attention_implementation(*arrays, 0.0, platform="gpu", precision=precision)

    assert (
        select_for(np.float32, "TF32_TF32_F32") == select_for(np.float32, "F32_F32_F32") == "triton"
    )
    assert (
        select_for(jnp.bfloat16, "BF16_BF16_F32") == select_for(jnp.bfloat16, "highest") == "cudnn"
    )
    assert (
        select_for(np.float32, "BF16_BF16_F32_X3")
        == select_for(np.float16, "BF16_BF16_F32")
        == "xla"
    )


def test_a_mismatched_cuda_plugin_disables_triton(monkeypatch):
    monkeypatch.setattr(device, "get_compute_capability", lambda: 9.0)
    monkeypatch.setattr(
        device, "get_triton_unsupported_reason", device.get_triton_unsupported_reason.__wrapped__
    )
    monkeypatch.delattr("jaxlib.gpu_triton.TritonKernel", raising=False)  # As jaxlib then does.
    assert jaxdrop.attention_implementation(*make_qkv(), 0.1, platform="gpu") == "xla"
    with pytest.raises(ValueError, match="needs a CUDA plugin that matches jaxlib"):
        jaxdrop.attention(make_key(), *make_qkv(queries=5), 0.1, implementation="triton")


def test_attention_implementation_checks_its_arguments():
    with pytest.raises(ValueError, match="implementation cannot be 'flash'"):
        jaxdrop.attention_implementation(*make_qkv(), 0.1, implementation="flash")
    with pytest.raises(ValueError, match="broadcast_dims has axis 4"):
        jaxdrop.attention_implementation(*make_qkv(), 0.1, broadcast_dims=4)


def test_cpu_arrays_use_xla_when_a_gpu_is_present(triton, hopper):
    with jax.default_device(jax.devices("cpu")[0]):
        function = functools.partial(jaxdrop.attention, make_key(), rate=0.3)
        arrays = make_qkv(queries=51)
        assert "callback" not in jax.jit(function).lower(*arrays).as_text()
        expected = compute_output_and_gradients(
            functools.partial(attend_reference, make_key(), rate=0.3), *arrays
        )
        assert_close_in_norm(compute_output_and_gradients(function, *arrays), expected)


@gpu_only
@pytest.mark.parametrize(("rate", "kernel"), [(0.1, "triton"), (0.0, "cudnn")])
def test_the_reported_backend_runs_on_a_gpu(rate, kernel):
    arrays = make_qkv(queries=256, head_dim=64, dtype=jnp.bfloat16)
    function = functools.partial(jaxdrop.attention, make_key(), rate=rate, is_causal=True)
    assert jaxdrop.attention_implementation(*arrays, rate, is_causal=True) == kernel
    assert kernel in jax.jit(function).lower(*arrays).as_text()
    expected = functools.partial(attend_reference, make_key(), rate=rate, is_causal=True)
    assert_close_in_norm(function(*arrays), expected(*arrays), jnp.bfloat16)
    assert_close_in_norm(
        compute_output_and_gradients(function, *arrays),
        compute_output_and_gradients(expected, *arrays),
        jnp.bfloat16,
    )


@gpu_only
@pytest.mark.parametrize("rate", [0.1, 0.0])
@pytest.mark.parametrize("mesh_kind", ["Auto", "Explicit", "shard_map"])
def test_the_default_kernels_run_on_a_mesh(mesh_kind, rate):
    def attend(function, *arrays):
        k = (
            jax.lax.pcast(make_key(), "a", to="varying")
            if function is jaxdrop.attention and is_manual
            else make_key()
        )
        return function(k, *arrays, rate, is_causal=True)

    arrays, is_manual = (
        make_qkv(queries=128, head_dim=64, dtype=jnp.bfloat16),
        mesh_kind == "shard_map",
    )
    expected = compute_output_and_gradients(functools.partial(attend, attend_reference), *arrays)
    attend_fused = functools.partial(attend, jaxdrop.attention)
    types = (getattr(jax.sharding.AxisType, "Auto" if is_manual else mesh_kind),)
    with jax.set_mesh(jax.make_mesh((1,), ("a",), types)):
        if is_manual:
            attend_fused = jax.shard_map(attend_fused, in_specs=jax.P("a"), out_specs=jax.P("a"))
        actual = compute_output_and_gradients(attend_fused, *jax.device_put(arrays, jax.P("a")))
    assert_close_in_norm(actual, expected, jnp.bfloat16)


@gpu_only
@pytest.mark.lenient
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"queries": 198, "keys": 578, "head_dim": 80}, {"scale": 0.3}),
        ({"queries": 278, "heads": 4, "kv_heads": 2}, {"is_causal": True}),
        ({"queries": 300, "head_dim": 128}, {"local_window_size": (50, 0)}),
        ({"queries": 2, "head_dim": 8}, {"is_causal": True}),
    ],
)
def test_cudnn_matches_the_reference(sizes, options):
    q, k, v = make_qkv(**sizes, dtype=jnp.bfloat16)

    def attend_batched(function, q, k, v):
        return jax.vmap(lambda q: function(make_key(), q, k, v, 0.0, **options))(jnp.stack([q, -q]))

    functions = functools.partial(jaxdrop.attention, implementation="cudnn"), attend_reference
    results = (
        compute_output_and_gradients(functools.partial(attend_batched, f), q, k, v)
        for f in functions
    )
    assert_close_in_norm(*results, jnp.bfloat16)


def test_an_explicit_implementation_never_falls_back(monkeypatch):
    monkeypatch.setattr(device, "get_compute_capability", lambda: 0.0)
    for name, arrays, message in [
        ("triton", make_qkv(queries=3), "needs an NVIDIA GPU"),
        ("triton", make_qkv(head_dim=300), "head_dim up to 256, got 300"),
        ("cudnn", make_qkv(), "does not support dropout"),
        ("flash", make_qkv(), "implementation cannot be 'flash'"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxdrop.attention(make_key(), *arrays, 0.1, implementation=name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"q": np.ones((2, 70, 16))}, r"rank.*\(2, 70, 16\), \(2, 70, 2, 16\)"),
        ({"q": np.ones((3, 70, 2, 16))}, "one batch size"),
        ({"v": np.ones((2, 71, 2, 16))}, r"k and v to agree.*\(2, 71, 2, 16\)"),
        ({"q": np.ones((2, 70, 2, 8))}, "one head size"),
        ({"q": np.ones((2, 70, 3, 16))}, "multiple of k's"),
        ({"q": np.ones((2, 70, 2, 16), np.float16)}, "one real dtype, got float16, float32"),
        ({"mask": np.ones((2, 70))}, r"mask of shape \(2, 70\).*\(2, 2, 70, 70\)"),
        ({"mask": np.where(np.tri(70), 0, -np.inf)}, "mask must be boolean, got float32.*bias="),
        ({"bias": np.ones((70, 70), bool)}, "must be real, got bool.*mask="),
        ({"relative_bias": np.ones((2, 140))}, r"relative_bias.*\(2, 139\), got \(2, 140\)"),
        ({"relative_bias": np.ones((2, 139), bool)}, "relative_bias.*must be real, got bool"),
        ({"segment_ids": np.ones((2, 70))}, r"segment_ids must be integers.*float32\[2, 70\]"),
        ({"segment_ids": (np.ones((2, 70), int), [[1]])}, r"\(2, 70\) for the keys"),
        ({"prefix_lengths": [1, 2]}, "prefix_lengths.*Pass is_causal=True"),
        ({"query_offset": 0.5}, "query_offset must be integers"),
        ({"logits_soft_cap": 0}, "logits_soft_cap cannot be 0"),
        ({"return_residual": "yes"}, "return_residual must be one boolean"),
        ({"precision": "nonsense"}, "precision cannot be 'nonsense'"),
        ({"query_seq_lengths": [1, 2, 3]}, r"query_seq_lengths must be integers of shape \(2,\)"),
        ({"local_window_size": -1}, "local_window_size cannot be -1"),
        ({"broadcast_dims": 4}, "broadcast_dims has axis 4"),
        ({"key": None}, "key is None"),
        ({"rate": 10}, "rate must be in"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    arguments = dict(zip("qkv", make_qkv(), strict=True), key=make_key(), rate=0.1)
    with pytest.raises((TypeError, ValueError), match=f"^attention: .*{message}"):
        jaxdrop.attention(**arguments | overrides)
