"""The compiled Triton kernels against dense attention, in every branch of their configuration.

Without a GPU, the PTX for sm_80 and sm_90 runs in the emulator. A GPU runs the code for its own
architecture, and one of compute capability 9 also runs that for 8.
"""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from jaxdrop._attention.backends import device
from jaxdrop._attention.backends.triton import launch, tiling
from tests.attention.reference import (
    ON_GPU,
    assert_close_in_norm,
    attend_reference,
    check_against_reference,
    make_qkv,
    poison_padding,
)
from tests.helpers import make_data, make_key

RNG = np.random.default_rng(2)
CAUSAL = {"is_causal": True}


def make_sparse_mask(block_size):
    """Returns a mask in which rows and columns have two block ranges, and some are padding."""
    blocks = np.kron([[1, 0, 1], [0, 1, 0], [1, 0, 1]], np.ones((block_size, block_size))) > 0
    length = block_size * 5 // 2 - 3
    is_valid = ~np.isin(np.arange(length), [1, 5, length - 1])
    return blocks[:length, :length] & is_valid[:, None] & is_valid


def make_case(dtype, head_dim, query_count=None, value_dim=None, rate=0.3, sizes=None, **options):
    query_count = query_count or options["mask"].shape[-2]
    sizes = {"batch": 1, "heads": 1, "queries": query_count, "dtype": dtype} | (sizes or {})
    arrays = (
        *make_qkv(head_dim=head_dim, **sizes)[:2],
        make_qkv(head_dim=value_dim or head_dim, **sizes)[2],
    )
    return arrays, rate, options


IS_VALID = np.arange(192) < np.array([[192], [150]])
UNSORTED_IDS = np.repeat([7, -1, 7, 3, -1], [70, 64, 58, 64, 44])
CASES = {
    "unmasked": make_case("bfloat16", 64, 128),
    "causal": make_case(
        "float16", 20, 200, sizes={"keys": 133}, scale=-0.5, broadcast_dims=(2,), **CAUSAL
    ),
    "padded_batch": make_case(
        "bfloat16",
        64,
        sizes={"batch": 2},
        mask=IS_VALID[:, None, :, None] & IS_VALID[:, None, None] & (np.tri(192) > 0),
        broadcast_dims=(0, 1),
    ),
    "sorted_segments": make_case(
        "bfloat16", 128, 256, segment_ids=np.repeat([0, 1], [150, 106]), return_residual=True
    ),
    "unsorted_segments": make_case("bfloat16", 64, 300, segment_ids=UNSORTED_IDS),
    "prefix_and_window": make_case(
        "bfloat16", 32, 320, prefix_lengths=[70], local_window_size=40, **CAUSAL
    ),
    "lengths_and_offsets": make_case(
        "float16",
        16,
        200,
        value_dim=80,
        sizes={"batch": 2},
        local_window_size=(140, 30),
        query_offset=[-50, 9],
        query_seq_lengths=[200, 71],
        key_value_seq_lengths=[130, 999],
        broadcast_dims=(3,),
    ),
    "grouped_heads": make_case(
        "float16",
        48,
        sizes={"heads": 2, "kv_heads": 1},
        mask=np.stack([make_sparse_mask(64), make_sparse_mask(64)[::-1]]),
    ),
    "key_mask": make_case(
        "float32",
        16,
        33,
        sizes={"batch": 2, "keys": 300},
        mask=np.reshape([7, 99], (2, 1, 1, 1)) == UNSORTED_IDS,
        scale=jnp.float32(0.3),
    ),
    "query_mask_one_key": make_case(
        "float32", 16, 70, sizes={"keys": 1}, rate=0.0, mask=RNG.random((70, 1)) < 0.5
    ),
    "ieee_products": make_case("float32", 16, mask=make_sparse_mask(64), precision="highest"),
    "infinite_bias": make_case(
        "bfloat16",
        64,
        64,
        sizes={"keys": 128},
        bias=jnp.where(np.tri(64, 128, -9), make_data((64, 128)), -np.inf),
    ),
    "every_option": make_case(
        "float16",
        80,
        150,
        sizes={"keys": 300, "heads": 2},
        segment_ids=(UNSORTED_IDS[150:], UNSORTED_IDS),
        prefix_lengths=[100],
        query_offset=[150],
        local_window_size=80,
        logits_soft_cap=2.0,
        relative_bias=make_data((2, 599)),
        bias=make_data((150, 1)) + make_data((1, 300)),
        mask=RNG.random((150, 300)) < 0.9,
        query_seq_lengths=[140],
        key_value_seq_lengths=[280],
        return_residual=True,
        **CAUSAL,
    ),
    "soft_cap": make_case("bfloat16", 128, mask=make_sparse_mask(128), logits_soft_cap=5.0),
    "bfloat16_256": make_case("bfloat16", 160, value_dim=16, mask=make_sparse_mask(128)),
    "float32_64": make_case("float32", 48, value_dim=16, mask=make_sparse_mask(128)),
    "float32_128": make_case("float32", 80, value_dim=16, mask=make_sparse_mask(64)),
    "float32_256": make_case("float32", 256, mask=make_sparse_mask(16)),
}


@pytest.fixture(params=[8.0, 9.0], ids=["sm_80", "sm_90"])
def compute_capability(request, triton, monkeypatch):
    if ON_GPU and request.param > device.get_compute_capability():
        pytest.skip("This GPU cannot run code for a later architecture.")
    monkeypatch.setattr(device, "get_compute_capability", lambda: request.param)


# `make test` runs one case, and `make test-kernels` the others.
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.kernels] * (x != "padded_batch")) for x in CASES]
)
def test_values_and_gradients(compute_capability, name):
    arrays, rate, options = CASES[name]
    check_against_reference("triton", arrays, rate, **options)


@pytest.mark.kernels
def test_decoding_from_a_cache_with_unused_slots(compute_capability):
    q, k, v = make_qkv(queries=1, keys=200, head_dim=64, dtype=jnp.bfloat16)
    options = {"query_offset": np.array([0, 131])} | CAUSAL
    is_valid = np.arange(200)[:, None] <= options["query_offset"][:, None, None]
    attend = functools.partial(jaxdrop.attention, None, rate=0.0, implementation="triton")
    actual = jax.jit(lambda *arrays: attend(*arrays, **options))(
        q, poison_padding(k, is_valid), poison_padding(v, is_valid)
    )
    assert_close_in_norm(
        actual, attend_reference(make_key(), q, k, v, 0.0, **options), jnp.bfloat16
    )


def test_the_cases_cover_every_branch_and_tiling(triton, monkeypatch):
    calls = []

    def record_launch(call):
        calls.append(call)
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in call.outputs.items()}

    def trace_passes(arrays, rate, options):
        learned = {name: x for name, x in options.items() if isinstance(x, jax.Array)}

        def attend(arrays, learned):
            return jaxdrop.attention(
                make_key(), *arrays, rate, implementation=triton, **options | learned
            )

        results, vjp_fn = jax.vjp(attend, arrays, learned)
        return attend(arrays, learned), vjp_fn(results)

    monkeypatch.setattr(launch, "launch_kernel", record_launch)
    monkeypatch.setattr(device, "get_compute_capability", lambda: 9.0)
    for case in CASES.values():
        jax.jit(functools.partial(trace_passes, *case)).lower()

    branches = collections.defaultdict(set)
    for call in calls:
        for field in dataclasses.fields(call.config):
            value = getattr(call.config, field.name)
            if field.type is bool or "None" in str(field.type):
                branches[field.name].add(value is not None and value is not False)
    assert [name for name, values in branches.items() if len(values) < 2] == []
    assert {call.config.precision for call in calls} == {"ieee", "tf32"}
    assert {call.config.group_size > 1 for call in calls} == {False, True}
    for name in ("q", "v"):
        assert {getattr(call.config, name).block_d_tail > 0 for call in calls} == {False, True}
    # Hopper's tilings depend on the kernel. The others depend only on the size of a row.
    sparse_calls = [call for call in calls if call.config.has_multiple_ranges and call.config.rate]
    used = {(call.kernel, call.tiling._replace(max_registers=None)) for call in sparse_calls}
    assert used >= {
        x for row in tiling._HOPPER_CONFIGS.values() for x in zip(tiling.KERNELS, row, strict=True)
    }
    row_sizes = {
        (x.config.q.block_d + x.config.q.block_d_tail) * x.inputs["Q"].itemsize
        for x in sparse_calls
    }
    assert {min(x for x in tiling._DEFAULT_CONFIGS if x >= size) for size in row_sizes} == set(
        tiling._DEFAULT_CONFIGS
    )
