import asyncio
import json
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from sidecar.config import load_settings
from testbed.servers import free_port
from tests.support.proxy import CHAT, chat


def headway(*arguments):
    return [sys.executable, "-m", "sidecar", *arguments]


def serve_and_fail(*flags):
    ports = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
    backend = [] if "--backend" in flags else ["--backend", f"127.0.0.1:{free_port()}"]
    result = subprocess.run(
        headway("serve", *ports, *backend, *flags), capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--backend", "ftp://localhost"], "must start with http:// or https://"),
        (["--backend", "http://localhost:port"], "host or port is not valid"),
        (["--listen", "11435"], "is not HOST:PORT"),
        (["--slots", "0"], "slots"),
        (["--policy", "lifo"], "is not one of fifo"),
    ],
)
def test_bad_flags_give_one_line(flags, cause):
    assert cause in serve_and_fail(*flags)


def test_a_port_in_use_gives_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address}: address already in use" in serve_and_fail("--listen", address)


def test_it_refuses_itself_as_a_backend():
    port = free_port()
    assert "this proxy itself" in serve_and_fail(
        "--listen", f"127.0.0.1:{port}", "--backend", f"localhost:{port}/v1"
    )


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (file := tmp_path / "headway.yaml").write_text("policy: fifo\nslots: 2\nlisten: 127.0.0.1:1\n")
    settings = load_settings(file, {"policy": "sjf"}, {"HEADWAY_POLICY": "aging", "HEADWAY_SLOTS": "3"})
    assert (settings.policy, settings.slots, settings.listen) == ("sjf", 3, "127.0.0.1:1")


async def test_sigterm_drains_and_the_log_is_private_json(backend):
    flags = ["--backend", backend.url, "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
    process = await asyncio.create_subprocess_exec(*headway("serve", *flags), stderr=subprocess.PIPE)
    try:
        while "admin_url" not in (line := json.loads(await process.stderr.readline())):
            pass
        async with httpx.AsyncClient() as http:
            body = chat("private words", model="m\x1b[2J\x9b\n")
            pending = asyncio.create_task(
                http.post(line["url"] + CHAT, json=body, headers={"x-api-key": "private"})
            )
            call = await backend.next_call()
            process.send_signal(signal.SIGTERM)
            assert json.loads(await process.stderr.readline())["message"] == "draining"
            call.reply({"text": "private", "usage": {"prompt_tokens": 5, "completion_tokens": 6}})
            assert (await pending).status_code == 200
            log = (await process.stderr.read()).decode()
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()

    record = json.loads(log)
    assert (record["outcome"], record["output_tokens"], record["model"]) == ("completed", 6, body["model"])
    assert "private" not in log
    assert log.strip().isprintable()
