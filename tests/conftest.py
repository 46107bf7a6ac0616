import functools
import gc
import os
import tempfile
from pathlib import Path

import fastapi.routing
import pytest

from testbed import servers

# What --fast leaves out, beside the tests marked `slow`.
SLOW_DIRECTORIES = {
    *("benchmarks", "browser", "e2e", "k8s"),  # real servers and whole programs
    *("gpu", "predictor/training", "sidecar/cli", "sidecar/tools/demo"),  # compilers, training, large imports
}
SLOW_FIXTURES = {"real_servers", "start_redis", "learned", "cupy"}


def pytest_addoption(parser):
    parser.addoption(
        "--require-servers",
        action="store_true",
        help="fail the tests that need real servers if those are missing, rather than skip them",
    )
    parser.addoption("--vllm", action="store_true", help="run the tests that need real vLLM")
    parser.addoption(
        "--fast", action="store_true", help="leave out slow tests, and all that need real servers"
    )


def pytest_ignore_collect(collection_path, config):
    """Even importing these takes seconds."""
    slow = {Path(__file__).parent / directory for directory in SLOW_DIRECTORIES}
    return (config.getoption("--fast") and collection_path in slow) or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--fast"):
        slow = {
            item for item in items if item.get_closest_marker("slow") or SLOW_FIXTURES & {*item.fixturenames}
        }
        items[:] = [item for item in items if item not in slow]
        config.hook.pytest_deselected(items=list(slow))


def pytest_configure(config):
    """For whatever reads the environment before `state_dir` has run."""
    folder = tempfile.TemporaryDirectory()
    os.environ["XDG_STATE_HOME"] = folder.name
    config.add_cleanup(folder.cleanup)


@pytest.fixture(autouse=True)
def state_dir(tmp_path_factory, monkeypatch):
    """The default state directory, of the test and of what it starts: never the developer's own."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    monkeypatch.delenv("HEADWAY_STATE_DIR", raising=False)
    return folder / "headway"


@pytest.fixture(scope="session")
def real_servers(request):
    """Whatever starts Ollama or llama-server depends on this."""
    if servers.are_installed():
        return
    if request.config.getoption("--require-servers"):
        pytest.fail(servers.NOT_INSTALLED, pytrace=False)
    pytest.skip(servers.NOT_INSTALLED)


def pytest_make_parametrize_id(val, argname):
    """Gzip stamps the time on its output, and every worker must give a test the same name."""
    return f"gzipped-{argname}" if isinstance(val, bytes) and b"\x1f\x8b" in val else None


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Walking all that the tests import, and every app in FastAPI's caches, stalls a proxy for seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def shared_response_schemas():
    """Every proxy's admin app has the same ones, and building them is most of the time it takes to start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            fastapi.routing, "create_model_field", functools.cache(fastapi.routing.create_model_field)
        )
        yield
