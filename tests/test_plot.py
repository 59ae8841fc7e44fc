"""jaxdrop.plot."""

import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

from jaxdrop import mc, plot
from tests.helpers import assert_close


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 3)])
def test_mask_tints_exactly_what_is_dropped(ax, shape):
    mask = np.array([True, False]).reshape(2, *(1,) * (len(shape) - 1))
    assert plot.mask(np.ones(shape), mask, ax=ax) is ax
    assert (ax.images[1].get_array()[..., 3] > 0).tolist() == [[False] * 3, [True] * 3]


def test_schedule_plots_every_step(ax):
    line = plot.schedule(optax.linear_schedule(0, 1, 4), 5, ax=ax, label="up").lines[0]
    assert_close(
        line.get_xydata(), np.array([[0, 0], [1, 0.25], [2, 0.5], [3, 0.75], [4, 1], [5, 1]])
    )


@pytest.mark.parametrize("period", [2, 25, 100, 500])
def test_a_periodic_schedule_shows_its_range(ax, period):
    line = plot.schedule(lambda step: step % period / period, np.uint16(50_000), ax=ax).lines[0]
    steps, rates = line.get_data()
    assert (steps[0], steps[-1]) == (0, 50_000)
    assert_close(rates, steps % period / period)
    assert np.ptp(rates) >= 0.99 * (period - 1) / period


def test_band_sorts_its_points(ax):
    plot.band([[2], [1]], mc.Prediction(np.array([[5], [3]]), np.array([[4], [1]])), ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[1, 3], [2, 5]]
    assert set(map(tuple, ax.collections[0].get_paths()[0].vertices)) == {
        (1, 1),
        (1, 5),
        (2, 1),
        (2, 9),
    }


def test_unsupported_shapes_raise(ax):
    with pytest.raises(ValueError, match=r"\(2, 2, 2\)"):
        plot.mask(np.ones((2, 2, 2)), True, ax=ax)
    with pytest.raises(ValueError, match="one number of each"):
        plot.band([1, 2], (np.ones((2, 2)), np.ones((2, 2))), ax=ax)
