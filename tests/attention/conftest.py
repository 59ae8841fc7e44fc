import contextlib
import dataclasses
import functools
from unittest import mock

import pytest

from jaxdrop._attention.backends import table
from jaxdrop._attention.backends.xla import XLA, tiling
from tests.attention.reference import ON_GPU, TF32_TOLERANCE, TOLERANCES, TRITON
from tests.emulator.launch import emulate_gpu


@pytest.fixture
def triton(monkeypatch):
    """Makes "triton" available: on the GPU if there is one, and otherwise in the emulator."""
    pytest.importorskip("triton")
    monkeypatch.setitem(TOLERANCES, "float32", TF32_TOLERANCE)
    with contextlib.nullcontext() if ON_GPU else emulate_gpu(8.0):
        yield "triton"


@pytest.fixture
def tiled(monkeypatch):
    """Registers the XLA back end with tiles so small that the test cases run its loops."""
    limits = tiling._TileLimits(2**14, max_untiled=0, max_block=128, min_block=128)
    patch = functools.partial(mock.patch.object, tiling, "_get_tile_limits", lambda *_: limits)
    backend = dataclasses.replace(XLA, name="tiled", lowering_context=patch)
    monkeypatch.setitem(table.BACKENDS, "tiled", backend)
    return "tiled"


@pytest.fixture(params=["xla", TRITON])
def implementation(request):
    return "xla" if request.param == "xla" else request.getfixturevalue(request.param)
