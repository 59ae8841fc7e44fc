"""Properties of dropout and its variants as compiled by XLA's GPU compiler."""

import functools
import re

import jax
import pytest

import jaxdrop
from tests.compile_gpu.targets import h100_only
from tests.helpers import find_collectives, make_key
from tests.variants.cases import parametrize_cases

SHAPE = (64, 6, 6, 2048)
SIZE = 64 * 6 * 6 * 2048


def find_full_size_kernels(compiled):
    """Returns the entry's kernels whose output has as many elements as the input."""
    entry = compiled.as_text().split("\nENTRY")[1]
    output_types = re.findall(r"= (.*?) (?:fusion|custom-call|copy)\(", entry)
    return [
        types
        for types in output_types
        if "[{},{},{},{}]".format(*SHAPE) in types or f"[{SIZE}]" in types
    ]


@parametrize_cases()
def test_both_passes_store_no_noise_and_need_no_collective(gpu, case):
    def compute_passes(x, cotangent):
        output, vjp_fn = jax.vjp(lambda x: case.call(make_key(), x, 0.1)[0], x)
        return output, vjp_fn(cotangent)

    for placement, shard_count in (
        ({}, 1),
        ({"mesh": gpu.make_mesh(), "spec": ("a", None, None, "b")}, 4),
    ):
        compiled, _ = gpu.compile(compute_passes, *[gpu.make_array_type(SHAPE, **placement)] * 2)
        assert not find_collectives(compiled)
        # DropBlock holds two masks of a byte for each element, with margins around each map.
        max_bytes = 2.25 * SIZE if case.name == "block" else SIZE // 4
        assert compiled.memory_analysis().temp_size_in_bytes <= max_bytes // shard_count


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_dropout_is_one_pass_over_the_data(gpu, dtype):
    def compute_output(key, x, rate):
        return jaxdrop.dropout(key, x, rate).output

    def compute_gradient(key, x, rate):
        return jax.vjp(lambda x: compute_output(key, x, rate), x)[1](x)

    arguments = (
        gpu.make_array_type((2,), "uint32"),
        gpu.make_array_type(SHAPE, dtype),
        gpu.make_array_type((), "float32"),
    )
    for function in (compute_output, compute_gradient):
        compiled, _ = gpu.compile(function, *arguments)
        assert len(find_full_size_kernels(compiled)) == 1
        assert compiled.memory_analysis().temp_size_in_bytes < 4096


def compile_memory_accesses(gpu, function, shape, dump_directory):
    """Returns the kinds of load and store that `function(key, x)` compiles to, and the program."""
    lowered = jax.jit(function).lower(
        gpu.make_array_type((2,), "uint32"), gpu.make_array_type(shape)
    )
    compiled = lowered.compile({"xla_dump_to": str(dump_directory), "xla_dump_emitter_re": ".*"})
    ptx = "".join(path.read_text() for path in dump_directory.glob("*.ptx"))
    return set(map(".".join, re.findall(r"\b(ld|st)\.global(?:\.nc)?\.(\S+)", ptx))), compiled


@h100_only
@pytest.mark.parametrize(
    ("function", "pass_count"),
    [
        (jaxdrop.dropout, 1),
        (jaxdrop.gaussian_noise, 1),
        (jaxdrop.concrete_dropout, 1),
        (functools.partial(jaxdrop.drop_block, block_size=5), 3),  # Two are over bytes of mask.
    ],
    ids=["dropout", "noise", "concrete", "block"],
)
def test_loads_and_stores_are_at_least_32_bits(gpu, function, pass_count, tmp_path):
    shape = (64, 28, 28, 256)
    accesses, compiled = compile_memory_accesses(
        gpu, lambda k, x: function(k, x, 0.1).output, shape, tmp_path
    )
    narrow_accesses = {access for access in accesses if re.fullmatch(r"\w+\.[a-z](8|16)", access)}
    # The XLA of jax 0.10 does not vectorize the stores of DropBlock's first concatenation.
    has_byte_stores = pass_count > 1 and jax.__version_info__ < (0, 11)
    assert accesses and narrow_accesses == ({"st.b8"} if has_byte_stores else set())
    entry = compiled.as_text().split("\nENTRY")[1]
    assert len(re.findall(r"= \w+\[64,\d\d,\d\d,256\]\S* (?:fusion|copy)\(", entry)) == pass_count


@h100_only
def test_dropout_on_an_odd_size_fuses_with_its_neighbours(gpu):
    def add_residual(key, x):
        return x + jaxdrop.dropout(key, x, 0.1).output

    compiled, _ = gpu.compile(
        add_residual, gpu.make_array_type((2,), "uint32"), gpu.make_array_type((31, 2003, 3001))
    )
    assert compiled.as_text().split("\nENTRY")[1].count("= bf16[") == 2  # The input and output.
    assert compiled.memory_analysis().temp_size_in_bytes < 2**14


def test_token_dropout(gpu):
    x = gpu.make_array_type((64, 197, 768), mesh=gpu.make_mesh(), spec=(("a", "b"),))

    def compute_loss(x):
        return jaxdrop.token_dropout(make_key(), x, 0.5).output.astype("float32").sum()

    assert not find_collectives(gpu.compile(jax.grad(compute_loss), x)[0])
