import pytest

from jaxdrop._accelerate import site


@pytest.fixture
def disable_size_thresholds(monkeypatch):
    """Disables the minimum sizes for fusing attention, so that tests can use small inputs."""
    monkeypatch.setattr(site, "SHORTEST", 1)
    monkeypatch.setattr(site, "FEWEST_WEIGHTS", 1)
