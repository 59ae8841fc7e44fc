"""The emulator computes what small kernels mean, and detects each kind of error that it claims."""

import numpy as np
import pytest

from tests.emulator.errors import KernelError, UnsupportedError
from tests.emulator.kernel import Kernel

# Two warps. %r0 is the thread's index, and %r1 four times that. %rd0 and %rd1 point to the thread's
# element of the input and of the output. The body leaves its result in %r2.
TEMPLATE = """
.visible .entry example(
    .param .u64 .ptr .global .align 1 input,
    .param .u64 .ptr .global .align 1 output
)
.reqntid 64
{
    .reg .pred %p<1>; .reg .b32 %r<4>; .reg .b64 %rd<2>;
    mov.u32 %r0, %tid.x; shl.b32 %r1, %r0, 2;
    ld.param.b64 %rd0, [input]; mad.wide.u32 %rd0, %r0, 4, %rd0;
    ld.param.b64 %rd1, [output]; mad.wide.u32 %rd1, %r0, 4, %rd1;
    ld.global.b32 %r2, [%rd0];
BODY
    st.global.b32 [%rd1], %r2;
    ret;
}
"""
INPUT = np.arange(64, dtype=np.int32) * 3 - 70
OTHER_WARP = "xor.b32 %r3, %r1, 128;"
STORE, LOAD = "st.shared.b32 [%r1], %r2;", "ld.shared.b32 %r2, [%r3];"
COPY = "cp.async.ca.shared.global [%r1], [%rd0], 4; cp.async.commit_group;"
WAIT, BARRIER = "cp.async.wait_group 0;", "bar.sync 0;"


def run_body(body):
    output = np.zeros_like(INPUT)
    Kernel(TEMPLATE.replace("BODY", body), shared_memory_size=256).launch(1, [INPUT], [output])
    return output


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r2, %r2, 4;", np.trunc(INPUT / 4)),
        ("shfl.sync.bfly.b32 %r2, %r2, 1, 31, -1;", INPUT[np.arange(64) ^ 1]),
        (OTHER_WARP + STORE + BARRIER + LOAD, np.roll(INPUT, 32)),
        (OTHER_WARP + COPY + WAIT + BARRIER + LOAD, np.roll(INPUT, 32)),
        (
            "$loop:\nadd.s32 %r2, %r2, 7; setp.lt.s32 %p0, %r2, 0; @%p0 bra $loop;",
            np.maximum(INPUT + 7, INPUT % 7),
        ),
    ],
    ids=["signed_division", "shuffle", "barrier", "async_copy", "divergent_loop"],
)
def test_results(body, expected):
    np.testing.assert_array_equal(run_body(body), expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r2, [%rd0+4];", "global address .* out of bounds"),
        ("ld.shared.b32 %r2, [%r1+4];", "shared address .* out of bounds"),
        ("ld.global.b32 %r2, [%rd0+2];", "not aligned"),
        ("st.global.b32 [%rd0], %r2;", "write to input 0"),
        (OTHER_WARP + STORE + LOAD, "read after another warp's write"),
        (OTHER_WARP + LOAD + STORE, "write after another warp's read"),
        ("and.b32 %r1, %r1, 127;" + STORE, "two warps write different values"),
        (OTHER_WARP + COPY + BARRIER + LOAD, "pending cp.async"),
        (OTHER_WARP + COPY + BARRIER + WAIT + LOAD, "read after another warp's write"),
    ],
)
def test_invalid_accesses_raise(body, message):
    with pytest.raises(KernelError, match=message):
        run_body(body)


@pytest.mark.parametrize(
    "body", ["add.sat.s32 %r2, %r2, 1;", "setp.lt.u32 %p0, %r0, 9; @%p0 bar.sync 0;"]
)
def test_unmodelled_features_raise(body):
    with pytest.raises(UnsupportedError):
        run_body(body)
