"""Runs schemathesis against a real `headway serve`, without an admin token and with one.

python -m tests.fuzz.admin [EXAMPLES]
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from sidecar.tools.demo.server import MODEL

BIN = Path(sys.executable).parent
ENDLESS_PATHS = ("/drained", "/api/v1/live")
# Made-up names would reach only the 404s.
CONFIG = """
[dictionaries.keys]
values = ["finished", "twice", "running", "waiting"]
[dictionaries.backends]
values = ["simulated"]
[parameters]
"path.key" = { dictionary = "keys", probability = 0.3 }
"path.name" = { dictionary = "backends", probability = 0.3 }
[[operations]]  # it is not ready once its backend has been drained
include-path = "/readyz"
checks.not_a_server_error.expected-statuses = [200, "4xx", 503]
"""


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def wait_until_ready(admin_url):
    for _ in range(600):
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{admin_url}/readyz").is_success:
                return
        time.sleep(0.1)
    sys.exit("headway serve did not become ready")


def send_traffic(stack, address):
    """Leaves a request in each state, and two that share an id."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Write a long story."}]}
    url, http = f"http://{address}/v1/chat/completions", stack.enter_context(httpx.Client(timeout=60))
    for name in ("finished", "twice", "twice"):
        http.post(url, json=body | {"max_tokens": 1}, headers={"X-Request-Id": name}).raise_for_status()
    for name in ("running", "waiting"):
        long = body | {"stream": True, "max_tokens": 4000, "min_tokens": 4000, "ignore_eos": True}
        content = httpx.Request("POST", url, json=long).content
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address}\r\nX-Request-Id: {name}\r\n"
        client = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port)))
        client.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)


def passes(backend_url, token, examples):
    listen, admin = free_address(), free_address()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "schemathesis.toml").write_text(CONFIG)
        (folder / "headway.yaml").write_text(f"backends: [{{name: simulated, url: '{backend_url}'}}]")
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HEADWAY_")}
        flags = ["--config", folder / "headway.yaml", "--state-dir", folder, "--slots", "1", "--gpu", "off"]
        log = stack.enter_context((folder / "log").open("w"))
        stack.enter_context(
            started(
                *(BIN / "headway", "serve", "--listen", listen, "--admin-listen", admin, *flags),
                env=environment | ({"HEADWAY_ADMIN_TOKEN": token} if token else {}),
                stdout=log,
                stderr=log,
            )
        )
        wait_until_ready(f"http://{admin}")
        send_traffic(stack, listen)
        command = [BIN / "schemathesis", "run", f"http://{admin}/api/v1/openapi.json", "--checks", "all"]
        command += ["--max-examples", str(examples), "--request-timeout", "10"]
        command += [f"--exclude-path={path}" for path in ENDLESS_PATHS]
        if token:  # it also repeats each call with no token and with a wrong one, and expects a refusal
            command.append(f"--header=Authorization: Bearer {token}")
        # It learns every key from the queue, and would cancel them all before it had promoted any.
        rounds = (["--exclude-path=/api/v1/requests/{key}/cancel"], [])
        statuses = [subprocess.run([*command, *flags], cwd=folder).returncode for flags in rounds]
        logged = (folder / "log").read_text()
        if "Traceback" in logged:
            print(logged)
            return False
        if unreached := [each for each in ("promoted", "cancelled") if f"request was {each}" not in logged]:
            print(f"no request was {' or '.join(unreached)}: ask for more examples")
            return False
        return not any(statuses)


def main(examples="100"):
    # So slow that the requests which it is given are still there to be promoted and cancelled.
    with started(sys.executable, "-m", "sidecar.demo", "--speed=0.02", stdout=subprocess.PIPE) as backend:
        url = backend.stdout.readline().strip()
        results = [passes(url, token, int(examples)) for token in (None, secrets.token_hex())]
    sys.exit(not all(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
