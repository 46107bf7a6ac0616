import pytest

from benchmarks import servers


def pytest_addoption(parser):
    parser.addoption(
        "--require-servers",
        action="store_true",
        help="fail the tests that need real servers if those are missing, rather than skip them",
    )


@pytest.fixture(scope="session")
def real_servers(request):
    """Whatever starts Ollama or llama-server depends on this."""
    if servers.are_installed():
        return
    if request.config.getoption("--require-servers"):
        pytest.fail(servers.NOT_INSTALLED, pytrace=False)
    pytest.skip(servers.NOT_INSTALLED)
