"""Headway runs away from the checkout, with only the files and dependencies that it declares."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from sidecar.cli import main
from testbed.servers import Headway, clean_environment, free_port
from tests.e2e import calls
from tests.e2e.calls import Ask
from tests.support.backend import ScriptedBackend
from tests.support.proxy import CHAT, chat
from tests.support.traffic import requests

CHECKOUT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")  # it installs in seconds what takes pip a minute
ENVIRONMENT = clean_environment() | {"PYTHONPATH": ""}
MOST_INSTALL_MB = 400  # 354 on x86-64 Linux, with room for new releases. Raise the README's figure with it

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


async def test_serve_retrains_with_no_extra(headway_command, tmp_path):
    """Only the retraining child imports the training libraries, so serving alone would not miss one."""

    async def answer(call):
        call.reply({"usage": {"prompt_tokens": 3, "completion_tokens": call.json["seed"]}})

    async with ScriptedBackend() as backend, httpx.AsyncClient(trust_env=False, timeout=60) as http:
        backend.handler = answer
        flags = ["--state-dir", str(tmp_path)]
        environment = ENVIRONMENT | {"HEADWAY_KEEP_OBSERVATIONS": "true"}
        headway = Headway(backend.url, flags=flags, program=[headway_command], environment=environment)
        await asyncio.to_thread(headway.__enter__)
        try:
            for text, tokens in requests(220, seed=5):
                (await http.post(headway.url + CHAT, json=chat(text, seed=tokens))).raise_for_status()
            status_url = f"{headway.admin_url}/api/v1/predictor"
            while not (verdict := (await http.get(status_url)).json()["last_retraining"]):
                await asyncio.sleep(0.1)
            assert verdict["promoted"], verdict["reason"]
        finally:
            await asyncio.to_thread(headway.__exit__)


def test_every_command_loads_with_no_extra(headway_command, tmp_path):
    # One process, since each would import the same large libraries again.
    program = """
from sidecar.cli import main
print(*(name for name in main.list_commands(None) if main.get_command(None, name)))
"""
    python = Path(headway_command).with_name("python")
    assert run(python, "-c", program, cwd=tmp_path).split() == main.list_commands(None)


def test_the_install_has_not_grown(headway_command):
    """The README's figure also counts pip and compiled bytecode, which uv leaves out."""
    files = Path(headway_command).parents[1].glob("lib/*/site-packages/**/*")
    sizes = [path.stat().st_size for path in files if path.is_file() and path.suffix != ".pyc"]
    assert 0 < sum(sizes) / 1e6 <= MOST_INSTALL_MB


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
