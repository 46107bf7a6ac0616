import pytest

from predictor import load_predictor


@pytest.fixture(scope="session")
def bundled():
    return load_predictor()
