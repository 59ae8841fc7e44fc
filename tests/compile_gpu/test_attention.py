"""Properties of attention as compiled by XLA's GPU compiler."""

import re

import jax
import jax.numpy as jnp
import pytest
import triton
from flax import linen as nn
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import jaxdrop
from tests.compile_gpu.targets import find_kernel_launches, h100_only
from tests.helpers import find_collectives, make_key

B, T, H = 4, 1024, 4
KERNELS = ["forward", "query_gradient", "key_value_gradient"]
CAUSAL = {"is_causal": True}
PER_EXAMPLE = ((B,), "int32")

# Each entry is (dtype, head_dim, value_dim, options). A tuple option is an array's (shape, dtype).
CASES = {
    "unmasked": ("bfloat16", 64, 64, {}),
    "causal": ("bfloat16", 128, 128, CAUSAL),
    "float32": ("float32", 128, 128, CAUSAL),
    "head_dim_256": ("float16", 256, 256, {"precision": "highest"}),
    "value_dim": ("bfloat16", 96, 64, CAUSAL),
    "mask": ("bfloat16", 128, 128, {"mask": ((B, 1, T, T), "bool")}),
    "bias": ("float16", 64, 64, {"bias": ((H, T, T), "float32"), "scale": ((), "float32")}),
    "lengths": (
        "bfloat16",
        64,
        64,
        {"query_seq_lengths": PER_EXAMPLE, "key_value_seq_lengths": PER_EXAMPLE},
    ),
    "segment_ids": ("bfloat16", 64, 64, {"segment_ids": ((B, T), "int32")} | CAUSAL),
    "prefix": (
        "bfloat16",
        64,
        64,
        {"prefix_lengths": PER_EXAMPLE, "local_window_size": 99} | CAUSAL,
    ),
    "offset": ("bfloat16", 64, 64, {"query_offset": PER_EXAMPLE, "return_residual": True} | CAUSAL),
    "soft_cap": ("bfloat16", 128, 128, {"logits_soft_cap": 50.0} | CAUSAL),
    "relative_bias": ("bfloat16", 64, 64, {"relative_bias": ((H, 2 * T - 1), "float32")}),
}
# The maximum spilled bytes in a problem's kernels, under either ptxas. The default is 0.
if triton.__version__.startswith("3.6."):
    MAX_SPILLED_BYTES = {
        8: {"bias": 4, "segment_ids": 4, "prefix": 16, "offset": 4, "relative_bias": 44},
        9: {"causal": 16, "head_dim_256": 40, "mask": 16},
        10: {"prefix": 8},
    }
else:
    MAX_SPILLED_BYTES = {
        8: {"bias": 144, "lengths": 16, "offset": 16, "relative_bias": 32},
        9: {"causal": 16, "head_dim_256": 40, "mask": 84},
        10: {"causal": 4, "mask": 16, "soft_cap": 4},
    }


def compile_passes(
    gpu, dtype="bfloat16", head_dim=64, value_dim=64, options=CAUSAL, length=T, **placement
):
    """Compiles both passes. `placement` has the mesh and the spec of q, k and v."""
    mesh = placement.get("mesh")
    arrays = {n: gpu.make_array_type(*x, mesh) for n, x in options.items() if isinstance(x, tuple)}
    override = {"implementation": "triton"} if gpu.capability > 9 else {}

    def compute_passes(q, k, v, arrays):
        def attend(q, k, v, arrays):
            return jaxdrop.attention(make_key(), q, k, v, 0.1, **options | arrays | override)

        results, vjp_fn = jax.vjp(attend, q, k, v, arrays)
        d_q, d_k, d_v, others = vjp_fn(results)
        learned = [x for x in others.values() if x.dtype != jax.dtypes.float0]
        return results, d_q, d_k, d_v, learned

    qkv = [
        gpu.make_array_type((B, length, H, size), dtype, **placement)
        for size in (head_dim, head_dim, value_dim)
    ]
    return gpu.compile(compute_passes, *qkv, arrays)


@pytest.mark.parametrize("name", CASES)
def test_each_option_compiles_onto_the_kernels(gpu, name):
    compiled, kernels = compile_passes(gpu, *CASES[name])
    assert len(find_kernel_launches(compiled)) == 3
    assert sorted(kernel.name for kernel in kernels) == sorted(KERNELS)
    # The A100's kernels must also fit the smallest Ampere GPU.
    shared_limit = 1024 * (99 if gpu.capability == 8 else gpu.shared_kib)
    assert max(kernel.shared_bytes for kernel in kernels) <= shared_limit
    spilled = max(kernel.spilled_bytes for kernel in kernels)
    assert spilled <= MAX_SPILLED_BYTES[gpu.capability].get(name, 0)


def test_decoding_copies_no_cache(gpu):
    def attend(q, k, v, mask):
        return jaxdrop.attention(None, q, k, v, 0.0, mask=mask, implementation="triton")

    q, cache = gpu.make_array_type((B, 1, H, 64)), gpu.make_array_type((B, 8192, H, 64))
    compiled, _ = gpu.compile(attend, q, cache, cache, gpu.make_array_type((B, 1, 1, 8192), "bool"))
    assert len(find_kernel_launches(compiled)) == 1
    assert compiled.memory_analysis().temp_size_in_bytes < cache.size // 8


@h100_only
def test_default_kernels_allow_three_programs_per_sm(gpu):
    _, kernels = compile_passes(gpu)
    registers = {kernel.name: kernel.registers for kernel in kernels}
    assert registers["forward"] <= 168 and registers["query_gradient"] <= 168


@pytest.mark.lenient
def test_the_default_backend_for_each_gpu(gpu, monkeypatch):
    """Compiling a cuDNN call needs the library, so this checks only the lowered program."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    markers = {"cudnn": "__cudnn$fmha", "triton": "triton_kernel_call", "xla": "stablehlo.dot"}
    q = gpu.make_array_type((B, 256, H, 64))
    for rate, expected in ((0.0, "cudnn"), (0.1, "xla" if gpu.capability > 9 else "triton")):
        attend = jax.jit(lambda q, rate=rate: jaxdrop.attention(make_key(), q, q, q, rate))
        text = attend.lower(q).as_text()
        assert [name for name, marker in markers.items() if marker in text] == [expected]


@h100_only
@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_memory_is_linear_in_the_length(gpu, implementation):
    options = CAUSAL | {"implementation": implementation}
    short, long = (
        compile_passes(gpu, options=options, length=length)[0].memory_analysis().temp_size_in_bytes
        for length in (8192, 65536)
    )
    assert long <= 10 * short


@h100_only
def test_the_xla_loop_has_bounded_trip_count_and_memory(gpu):
    def compute_loss(q, k, v):
        return (
            jaxdrop.attention(make_key(), q, k, v, 0.1, implementation="xla")
            .astype("float32")
            .sum()
        )

    compiled, _ = gpu.compile(
        jax.grad(compute_loss, (0, 1, 2)), *[gpu.make_array_type((4, 4096, 16, 128))] * 3
    )
    trip_counts = [
        int(n) for n in re.findall(r'known_trip_count":\{"n":"(\d+)', compiled.as_text())
    ]
    assert len(trip_counts) == 2 and max(trip_counts) <= 36
    assert compiled.memory_analysis().temp_size_in_bytes <= 1.5 * 2**30


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_batch_and_heads_need_no_collective(gpu, axis_type):
    compiled, _ = compile_passes(gpu, mesh=gpu.make_mesh(axis_type), spec=("a", None, "b"))
    assert len(find_kernel_launches(compiled)) == 3 and not find_collectives(compiled)
    assert f"bf16[{B // 2},{T},{H // 2},64]" in compiled.as_text()


@h100_only
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_queries_stay_sharded(gpu, axis_type):
    mesh, spec = gpu.make_mesh(axis_type), (None, ("a", "b"))
    compiled, _ = compile_passes(gpu, mesh=mesh, spec=spec)
    text = compiled.as_text()
    assert len(find_kernel_launches(compiled)) == 3 and " while(" not in text
    assert find_collectives(compiled) == {"all-gather", "reduce-scatter"}
    assert len(re.findall(r" all-gather(?:-start)?\(", text)) <= 4
    calls = find_kernel_launches(compiled)
    assert all(f"bf16[{B},{T // 4},{H},64]" in line for line in calls)
    expected = jax.NamedSharding(mesh, jax.P(*spec))
    assert all(x.is_equivalent_to(expected, 4) for x in jax.tree.leaves(compiled.output_shardings))


@h100_only
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_partly_manual_shard_map_keeps_the_heads_sharded(gpu, axis_type):
    mesh = gpu.make_mesh(axis_type)

    def attend_shard(q):
        return jaxdrop.attention(
            jax.random.fold_in(make_key(), jax.lax.axis_index("a")), q, q, q, 0.1
        )

    specs = {"in_specs": jax.P("a"), "out_specs": jax.P("a"), "axis_names": {"a"}}

    def compute_loss(q):
        return jax.shard_map(attend_shard, mesh=mesh, **specs)(q).astype("float32").sum()

    q = gpu.make_array_type((B, T, H, 64), mesh=mesh, spec=("a", None, "b"))
    compiled, _ = gpu.compile(jax.grad(compute_loss), q)
    calls = find_kernel_launches(compiled)
    assert len(calls) == 3 and all(f"bf16[{B // 2},{T},{H // 2},64]" in line for line in calls)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        options = {"deterministic": False, "dtype": jnp.bfloat16}
        for _ in range(2):
            attention = nn.MultiHeadAttention(H, dropout_rate=0.1, **options)
            x += attention(nn.LayerNorm(dtype=x.dtype)(x), mask=nn.make_causal_mask(x[..., 0]))
            x += nn.Dropout(0.1, deterministic=False)(nn.Dense(x.shape[-1], dtype=x.dtype)(x))
        return x


@h100_only
@pytest.mark.lenient
@pytest.mark.parametrize("axis_type", [None, "Auto"], ids=["one", "four"])
def test_training_step_of_a_converted_transformer(gpu, axis_type):
    model, mesh = jaxdrop.linen.convert(Transformer()), axis_type and gpu.make_mesh(axis_type)
    x = gpu.make_array_type((8, T, 256), mesh=mesh, spec=(("a", "b"),))
    params = jax.eval_shape(Transformer().init, make_key(), jnp.zeros((1, 2, 256), jnp.bfloat16))
    params = jax.tree.map(lambda x: gpu.make_array_type(x.shape, x.dtype, mesh), params)

    def train_step(params, x):
        def compute_loss(params):
            return jnp.mean(
                model.apply(params, x, rngs={"dropout": make_key()}).astype("float32") ** 2
            )

        return jax.tree.map(
            lambda x, gradient: x - 0.1 * gradient, params, jax.grad(compute_loss)(params)
        )

    compiled, _ = gpu.compile(train_step, params, x)
    assert len(find_kernel_launches(compiled)) == 6
    assert f",{H},{T},{T}]" not in compiled.as_text()
    assert find_collectives(compiled) == (
        {"all-reduce"} if axis_type else set()
    )  # Of the gradients.
