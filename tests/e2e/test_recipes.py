"""What docs/recipes.md tells an operator to do."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sidecar.config import Settings
from testbed.servers import Headway, LlamaServer
from tests.e2e import calls
from tests.e2e.calls import Ask

UNIT = (Path(__file__).parents[2] / "docs" / "headway.service").read_text()
INSTALLED_UNIT = UNIT.replace("/opt/headway/bin", str(Path(sys.executable).parent))


def directives(name, unit=UNIT):
    return [line.removeprefix(f"{name}=") for line in unit.splitlines() if line.startswith(f"{name}=")]


class Service(Headway):
    """The unit's own command and variables, with free ports in place of its fixed ones."""

    def __init__(self, backend_url):
        super().__init__(backend_url)
        self._unit = INSTALLED_UNIT.replace("http://127.0.0.1:11433", backend_url).replace(
            "127.0.0.1:11434", f"127.0.0.1:{self.port}"
        )
        assert directives("Environment", self._unit) == [
            f"HEADWAY_BACKEND={backend_url}",
            f"HEADWAY_LISTEN=127.0.0.1:{self.port}",
            "HEADWAY_STATE_DIR=%S/headway",
        ]

    def _command(self):
        (command,) = directives("ExecStart", self._unit)
        return command.split()

    def _environment(self):
        variables = dict(pair.split("=", 1) for pair in directives("Environment", self._unit))
        variables["HEADWAY_STATE_DIR"] = variables["HEADWAY_STATE_DIR"].replace("%S", str(self.folder))
        admin = {"HEADWAY_ADMIN_LISTEN": self.admin_url.removeprefix("http://")}
        return super()._environment() | variables | admin


def status_for_host(server, host):
    with calls.http_client(Ask(server.url)) as client:
        return client.get("/api/tags", headers={"Host": host}).status_code


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd: `apt-get install systemd`")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "headway.service"
    unit.write_text(INSTALLED_UNIT)
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert unit.name not in verdict.stderr  # an unknown directive is only a warning


def test_systemd_waits_longer_than_a_drain():
    (stop_timeout_s,) = directives("TimeoutStopSec")
    assert float(stop_timeout_s) > Settings().timeouts.drain_s


def test_the_units_command_serves_ollama(ollama_pair):
    with Service(ollama_pair[0].url) as service:
        ask = Ask(service.url)
        (answer,) = calls.ollama_chat(ask)
        assert service.record(ask.request_id)["output_tokens"] == answer["eval_count"]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(
            (host, 200)
            for host in ("localhost", "LOCALHOST:11434", "app.localhost", "127.0.0.1", "[::1]:11434")
        ),
        *((host, 200) for host in ("box.local", "host.docker.internal:11434", socket.gethostname())),
        *((host, 403) for host in ("llm.example.com", "localhost.example.com", "notlocalhost")),
    ],
)
def test_the_host_guard_agrees_with_ollamas(ollama_pair, host, status):
    assert [status_for_host(server, host) for server in ollama_pair] == [status, status]


def test_allowed_hosts_admits_more_names(ollama_pair):
    environment = {"HEADWAY_ALLOWED_HOSTS": "llm.example.com,*.lab.example.com"}
    expected = {"llm.example.com": 200, "a.lab.example.com:443": 200, "localhost": 200, "example.com": 403}
    with Headway(ollama_pair[0].url, environment=environment) as headway:
        assert {host: status_for_host(headway, host) for host in expected} == expected


@pytest.mark.parametrize(("origin", "status"), [("http://localhost:3000", 204), ("https://example.com", 403)])
def test_ollama_still_decides_which_pages_may_call_it(ollama_pair, origin, status):
    def preflight(server):
        with calls.http_client(Ask(server.url)) as client:
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            response = client.options("/api/chat", headers=headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    direct, proxied = map(preflight, ollama_pair)
    assert direct[0] == status
    assert proxied == direct


def test_llama_servers_key_still_guards_it(real_servers):
    with LlamaServer(flags=["--api-key", "right"]) as backend, Headway(backend.url) as headway:

        def status(key):
            with calls.http_client(Ask(headway.url)) as client:
                body = {"prompt": calls.QUESTION, "n_predict": 1}
                return client.post(
                    "/completion", json=body, headers={"Authorization": f"Bearer {key}"}
                ).status_code

        assert (status("right"), status("wrong")) == (200, 401)
