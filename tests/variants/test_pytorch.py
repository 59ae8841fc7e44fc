"""Values against PyTorch, where it is installed. Masks differ, so sets of values are compared."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from tests.helpers import assert_close, make_key

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.mark.parametrize(
    ("jaxdrop_function", "options", "torch_function"),
    [
        (jaxdrop.dropout, {}, F.dropout),
        (jaxdrop.spatial_dropout, {"channel_axis": 1}, F.dropout2d),
        (jaxdrop.alpha_dropout, {}, F.alpha_dropout),
        (jaxdrop.alpha_dropout, {"broadcast_dims": (2, 3)}, F.feature_alpha_dropout),
    ],
)
@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_values_drop_fraction_and_broadcast_axes_match_pytorch(
    jaxdrop_function, options, torch_function, rate
):
    torch.manual_seed(0)
    shape = (100, 100, 2, 3)
    outputs = (
        np.asarray(jaxdrop_function(make_key(), jnp.full(shape, 1.5), rate, **options).output),
        torch_function(torch.full(shape, 1.5), rate, training=True).numpy(),
    )
    assert_close(*map(np.unique, outputs))
    assert_close(*(np.mean(output == output.min()) for output in outputs), 0.02)
    assert len({tuple(np.ptp(output, axis).any() for axis in range(4)) for output in outputs}) == 1


@pytest.mark.parametrize(
    ("torch_function", "shape"), [(F.dropout1d, (50, 6)), (F.dropout3d, (50, 2, 3, 4))]
)
def test_unbatched_input_has_channels_on_axis_0(torch_function, shape):
    torch.manual_seed(0)
    actual = jaxdrop.spatial_dropout(
        make_key(), jnp.ones(shape), 0.5, channel_axis=0, batch_axis=None
    )
    for output in (np.asarray(actual.output), torch_function(torch.ones(shape), 0.5).numpy()):
        assert [axis for axis in range(len(shape)) if np.ptp(output, axis).any()] == [0]
