import pytest

from testbed import servers


@pytest.fixture(scope="session")
def cluster_tools(request):
    """Whatever starts the API server depends on this."""
    if not servers.are_cluster_tools_installed():
        refuse = pytest.fail if request.config.getoption("--require-servers") else pytest.skip
        refuse(servers.CLUSTER_TOOLS_NOT_INSTALLED)
