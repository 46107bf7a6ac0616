import asyncio
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from click.testing import CliRunner

from policies.simulation.slot_engine import EngineSpec
from sidecar.cli import main
from sidecar.tools.demo.server import SimulatedServer
from testbed.servers import clean_environment
from tests.support.proxy import eventually

FREE_PORTS = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]


@asynccontextmanager
async def demo(*arguments):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "sidecar", "demo", *FREE_PORTS, *arguments),
        env=clean_environment(),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def read_until(process, text):
    return (await process.stdout.readuntil(text.encode())).decode()


async def read_until_all(process, *texts):
    shown = ""
    async with asyncio.timeout(40):
        while not all(text in shown for text in texts):
            shown += await read_until(process, "\n")
    return shown


def admin(shown):
    """The dashboard's address comes first."""
    return httpx.AsyncClient(base_url=re.match(r"Dashboard +(\S+)", shown)[1])


async def test_it_shows_overtaking_a_pause_and_a_refusal_and_ctrl_c_ends_it_cleanly():
    async with demo("--simulated") as process:
        shown = await read_until_all(process, "overtook", "paused", "refused")
        async with admin(shown) as http:
            queue = (await http.get("/api/v1/queue")).json()
        process.send_signal(signal.SIGINT)
        rest, errors = await process.communicate()
    assert "simulated engine" in shown
    assert ("reports", "batch") in {(each["tenant"], each["class"]) for each in queue["waiting"]}
    assert (process.returncode, errors) == (0, b"")
    assert b"Stopped." in rest


async def test_the_fleet_splits_requests_and_one_simulated_gpu_throttles():
    async with demo("--fleet") as process:
        shown = await read_until_all(process, "read by sim-prefill", "throttles")
        async with admin(shown) as http, asyncio.timeout(10):
            throttled = []
            while not throttled:
                await asyncio.sleep(0.1)
                backends = (await http.get("/api/v1/backends")).json()["backends"]
                throttled = [each["name"] for each in backends for gpu in each["gpus"] if gpu["throttles"]]
        process.terminate()
        _, errors = await process.communicate()
    assert throttled == ["sim-c"]
    assert [gpu["name"] for each in backends for gpu in each["gpus"]] == ["Simulated GPU"] * 4
    assert (process.returncode, errors) == (0, b"")


async def test_it_uses_an_ollama_that_answers_and_lets_it_rest():
    async with (
        SimulatedServer(EngineSpec(decode_tokens_per_s=2000), models=["mine"]) as server,
        demo("--backend", server.url, "--policy", "fifo", "--slots", "1") as process,
    ):
        shown = await read_until_all(process, "everyone rests")
        await eventually(lambda: not server.engine.jobs)
        generated = server.engine.tokens_generated
        await asyncio.sleep(1)
        assert server.engine.tokens_generated - generated < 100  # at most the answers already asked for
    assert f"Ollama at {server.url}" in shown and "model mine:latest, policy fifo" in shown
    assert "overtook" not in shown


def test_it_will_not_open_a_port_that_needs_a_key(tmp_path):
    config = tmp_path / "headway.yaml"
    config.write_text("tenants: [{name: mine, keys: [secret]}]")
    result = CliRunner().invoke(main, ["demo", "--simulated", *FREE_PORTS, "--config", str(config)])
    assert result.exit_code == 2
    assert "the demo's tenants have no keys" in result.output


async def test_without_an_ollama_it_says_why_it_simulates_and_stops_on_time():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        async with demo("--backend", url, "--duration", "0.2") as process:
            shown, errors = await process.communicate()
    assert re.search(f"simulated engine at .*, since no Ollama answers at {url}", shown.decode())
    assert (process.returncode, errors) == (0, b"")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--duration nan", "--duration must be above zero"),
        ("--backend http://TAKEN", "choose one"),
        ("--fleet --backend http://TAKEN", "--fleet and --backend"),
        ("--listen TAKEN", "cannot listen on"),
    ],
)
def test_bad_input_is_one_line(arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = arguments.replace("TAKEN", f"127.0.0.1:{taken.getsockname()[1]}")
        result = CliRunner().invoke(main, ["demo", "--simulated", *FREE_PORTS, *arguments.split()])
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert message in result.output


async def test_sample_traffic_does_not_teach_the_users_proxy(state_dir):
    async with demo("--simulated", "--duration", "0.5") as process:
        assert await process.wait() == 0
    assert not state_dir.exists()
