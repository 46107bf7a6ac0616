import pytest

from tests.support.nvml import fake_nvml


@pytest.fixture(autouse=True)
def nvml():
    """Two healthy GPUs."""
    with fake_nvml() as fake:
        yield fake
