"""Headway runs away from the checkout, with only the files and dependencies that it declares."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.servers import Headway, clean_environment, free_port
from tests.e2e import calls
from tests.e2e.calls import Ask

CHECKOUT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")  # it installs in seconds what takes pip a minute
ENVIRONMENT = clean_environment() | {"PYTHONPATH": ""}

pytestmark = pytest.mark.timeout(600)  # the first run downloads every dependency


def run(*command, cwd, stdin=""):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(folder):
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, CHECKOUT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(_folder):
    """What is committed, which is less than the working tree if a file was never added."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git clone")
    return f"headway @ git+{CHECKOUT.as_uri()}"


@pytest.fixture(scope="module", params=[built_wheel, git_url])
def headway_command(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run(*UV, "venv", "--python", sys.executable, "venv", cwd=folder)
    run(*UV, "pip", "install", "--python", "venv", request.param(folder), cwd=folder)
    return str(folder / "venv" / "bin" / "headway")


def test_serve_forwards_a_real_answer(ollama_pair, headway_command):
    with Headway(ollama_pair[0].url, program=[headway_command], environment=ENVIRONMENT) as headway:
        ask = Ask(headway.url)
        (answer,) = calls.ollama_chat(ask)
        assert headway.record(ask.request_id)["output_tokens"] == answer["eval_count"]
        # It fails open, so a missing part would show only in the log.
        headway.stop()
        assert {json.loads(line)["level"] for line in headway.log.splitlines()} == {"info"}


def test_the_bundled_model_forecasts(headway_command, tmp_path):
    bodies = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in (calls.QUESTION, calls.ESSAY))
    forecasts = run(headway_command, "predict", "-", cwd=tmp_path, stdin=bodies)
    question, essay = map(json.loads, forecasts.splitlines())
    assert question["p50"] < essay["p50"]


def test_the_demo_shows_a_request_overtaking_and_stops_cleanly(headway_command, tmp_path):
    ports = ("--listen", f"127.0.0.1:{free_port()}", "--admin-listen", f"127.0.0.1:{free_port()}")
    command = (headway_command, "demo", "--simulated", "--duration", "60", *ports)
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as demo:
        assert demo.stdout.readline().startswith("Dashboard")
        assert "simulated engine" in demo.stdout.readline()
        assert any("overtook" in line for line in demo.stdout)
        demo.terminate()
        assert demo.wait() == 0
