import asyncio
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from click.testing import CliRunner

from benchmarks.servers import clean_environment
from policies.simulation.engine import EngineSpec
from sidecar.cli import main
from sidecar.demo.server import SimulatedServer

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


async def test_short_requests_overtake_and_ctrl_c_ends_it_cleanly():
    async with demo("--simulated") as process:
        shown = await read_until(process, "overtook")
        async with httpx.AsyncClient() as http:
            queue = (await http.get(re.search(r"Queue +(\S+)", shown)[1])).json()
        process.send_signal(signal.SIGINT)
        rest, errors = await process.communicate()
    assert "simulated engine" in shown
    assert re.search(r"#[6-9] .* overtook$", shown)  # the short ones are sent last
    assert {"waiting", "running"} <= set(queue)
    assert (process.returncode, errors) == (0, b"")
    assert b"Stopped." in rest


async def test_it_uses_an_ollama_that_answers_and_the_policy_that_is_given():
    async with (
        SimulatedServer(EngineSpec(decode_tokens_per_s=2000), models=["mine"]) as server,
        demo("--backend", server.url, "--policy", "fifo", "--slots", "1") as process,
    ):
        shown = await read_until(process, "Median")
    assert f"Ollama at {server.url}" in shown and "model mine:latest" in shown
    assert re.findall(r"#([2-9]) ", shown)[:3] == ["2", "3", "4"]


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
