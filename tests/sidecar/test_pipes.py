"""What our processes write arrives whole, however Python is told to buffer it."""

import fcntl
import json
import os
import subprocess
import sys
import termios

import psutil
import pytest

from sidecar.config import Settings
from sidecar.forecasting.forecaster import Forecaster
from sidecar.forecasting.learning.learner import Learner
from sidecar.proxy import parse_worker
from tests.e2e.waiting import eventually
from tests.support.traffic import requests, teach

pytestmark = pytest.mark.slow

LOGS_MUCH = """
from sidecar.logs import Log
with Log().installed() as log:
    for number in range(5000):
        log.write("info", "é" * 100, {"number": number})
    input()
"""
FREEZES_THE_CHILD = """
import sys
from tests.sidecar.test_pipes import output_despite_a_freeze, python
sys.stdout.buffer.write(output_despite_a_freeze(python(*sys.argv[1:]), sys.stdin.buffer.read()))
"""


@pytest.fixture(params=["1", ""], ids=["unbuffered", "buffered"])
def either_buffering(request, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", request.param)


@pytest.fixture
def unbuffered(monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")


def python(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], **pipes)


def wait_until_filling(pipe):
    def unread_bytes():
        return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)

    eventually(lambda: unread_bytes() > 2**15, timeout_s=120)


def freeze_in_mid_write(process, pipe):
    """As Ctrl-Z does. The write then returns, with only a part written."""
    wait_until_filling(pipe)
    (frozen := psutil.Process(process.pid)).suspend()
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    frozen.resume()


def output_despite_a_freeze(process, given=b""):
    with process:
        process.stdin.write(given)
        process.stdin.close()
        freeze_in_mid_write(process, process.stdout)
        return process.stdout.read()


def test_a_large_body_comes_back_from_its_child(unbuffered):
    kept = {"model": "m", "pad": "a" * 2**20}
    request = [parse_worker.Reading("", "", 2**24, None), kept | {"priority": 1}]
    output = output_despite_a_freeze(
        python("-m", parse_worker.__name__), "\n".join(map(json.dumps, request)).encode()
    )
    assert json.loads(output.partition(b"\n")[2]) == kept


async def test_a_model_comes_back_from_its_child(unbuffered, children):
    children.run(FREEZES_THE_CHILD)
    forecaster = Forecaster(settings := Settings(keep_observations=True))
    async with Learner(settings, forecaster) as learner:
        teach(forecaster, learner, requests(300))
        await learner.retrain()
        assert learner.last_verdict.promoted


def test_a_commands_output_is_whole(unbuffered, tmp_path):
    tenants = [{"name": f"team-{number}"} for number in range(2000)]
    (file := tmp_path / "headway.yaml").write_text(json.dumps({"tenants": tenants}))
    output = output_despite_a_freeze(python("-m", "sidecar", "config", "check", "--json", file))
    assert output.count(b'"team-') == 2000


@pytest.mark.parametrize("blocks", [True, False], ids=["blocking", "non-blocking"])
def test_the_log_is_whole(either_buffering, blocks):
    with python("-c", f"import os; os.set_blocking(2, {blocks}){LOGS_MUCH}") as process:
        freeze_in_mid_write(process, process.stderr)
        _, log = process.communicate(b"\n")
    assert [json.loads(line)["number"] for line in log.splitlines()] == list(range(5000))


def test_a_log_that_nobody_reads_does_not_prevent_exit(either_buffering):
    with python("-c", LOGS_MUCH) as process:
        wait_until_filling(process.stderr)
        process.stdin.write(b"\n")
        process.stdin.close()
        assert process.wait(20) == 0
