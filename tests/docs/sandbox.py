"""A reader's folder and shell, in which every address leads to a server that the test started."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx
import yaml
from click.testing import CliRunner

from sidecar.cli import main
from sidecar.tools.demo.server import MODEL
from testbed import servers
from tests.docs.pages import CHECKOUT, blocks
from tests.support.proxy import CHAT, chat

_ADDRESS = re.compile(r"(?<=://)[^\s/\"']+|\b(?:localhost|\d+\.\d+\.\d+\.\d+)(?::\d+)?")
_KEYS = {"CHAT_KEY": "chat-key", "ETL_KEY": "etl-key", "OPS_KEY": "ops-key"}
_TIMEOUT_S = 90
_DEPLOYMENT = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "llm", "labels": {"headway": "sidecar"}},
    "spec": {"template": {"spec": {"containers": [{"name": "engine", "image": "engine"}]}}},
}


@dataclass(frozen=True)
class Stage:
    """URLs of what is running."""

    ollama: str
    vllm: str
    proxy: str
    admin: str


class Sandbox:
    def __init__(self, folder, stage, block):
        self.folder = folder
        self._listen, self._admin_listen = (f"127.0.0.1:{servers.free_port()}" for _ in range(2))
        self.addresses = {
            "127.0.0.1:11434": stage.ollama,
            "gpu-1:11434": stage.ollama,
            "127.0.0.1:8081": stage.ollama,
            "127.0.0.1:8000": stage.vllm,
            "127.0.0.1:11435": stage.proxy,
            "127.0.0.1:11436": stage.admin,
            "127.0.0.1:8080": self._listen,
        }
        tools = (folder / "bin", *(tool.parent for tool in (servers.OLLAMA, servers.HELM, servers.KUSTOMIZE)))
        # These stand in for the default addresses, which are the developer's own servers.
        self._environment = servers.clean_environment() | {
            "HEADWAY_BACKEND": stage.ollama,
            "HEADWAY_LISTEN": self._listen,
            "HEADWAY_ADMIN_LISTEN": self._admin_listen,
            "OLLAMA_HOST": stage.proxy,
            "CURL_HOME": str(folder),
            "PATH": os.pathsep.join([*map(str, tools), os.environ["PATH"]]),
            "PYTHONPATH": str(CHECKOUT),
            **_KEYS,
        }
        self._write_tools()
        self._write_inputs(block)

    def localised(self, text):
        def ours(address):
            assert address[0] in self.addresses, f"no test server stands in for {address[0]}"
            return self.addresses[address[0]].removeprefix("http://")

        return _ADDRESS.sub(ours, text).replace("MODEL", MODEL)

    def run(self, command):
        """The exit status and the output."""
        if re.fullmatch(r"headway [^|>$]*", command) and "mine:" not in command:
            return self._run_here(command)
        with self._started(command) as process:
            output, _ = process.communicate(timeout=_TIMEOUT_S)
        return process.returncode, output

    def serve(self, command):
        """Starts a proxy, has it answer, and stops it."""
        with self._started(f"exec {command}") as process, httpx.Client(trust_env=False) as http:
            deadline = time.monotonic() + _TIMEOUT_S
            while not _is_ready(http, self._admin_listen):
                assert process.poll() is None, process.stdout.read()
                assert time.monotonic() < deadline, "it never became ready"
                time.sleep(0.05)
            for tokens in (2, 5, 9):
                body = chat(model=MODEL, max_tokens=tokens, stream=True)
                key = {"Authorization": f"Bearer {_KEYS['CHAT_KEY']}"}
                http.post(f"http://{self._listen}{CHAT}", json=body, headers=key).raise_for_status()
            process.terminate()
            output, _ = process.communicate(timeout=_TIMEOUT_S)
        return process.returncode, output

    def _run_here(self, command):
        """Starting Python takes longer than most commands do, so only those that need a shell get one."""
        environment = self._environment_for(command)
        with contextlib.chdir(self.folder), mock.patch.dict(os.environ, environment, clear=True):
            result = CliRunner().invoke(
                main, shlex.split(self.localised(command))[1:], catch_exceptions=False
            )
        return result.exit_code, result.output

    def _environment_for(self, command):
        environment = dict(self._environment)
        if "--config headway.yaml" in command and self._config_names_backends:
            del environment["HEADWAY_BACKEND"]
        return environment

    @contextlib.contextmanager
    def _started(self, command):
        with subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", self.localised(command)],
            cwd=self.folder,
            env=self._environment_for(command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def _write_tools(self):
        (self.folder / "bin").mkdir()
        for name, flags in (("headway", "-P -m sidecar"), ("python", "")):  # -P, as for an installed script
            (self.folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {flags} "$@"\n')
            (self.folder / "bin" / name).chmod(0o755)
        (self.folder / ".curlrc").write_text('fail\nsilent\nshow-error\nnoproxy = "*"\n')

    def _write_inputs(self, block):
        """What the page has shown so far, and the files that it supposes a reader has."""
        config = (CHECKOUT / "docs" / "headway.example.yaml").read_text()
        on_page = blocks(block.page)
        for earlier in on_page[: on_page.index(block)]:
            if Path(earlier.title).suffix:
                (self.folder / earlier.title).write_text(earlier.text)
            elif earlier.language == "yaml" and not earlier.title and "headway.yaml" in block.text:
                config = earlier.text
        self._config_names_backends = "backends" in yaml.safe_load(config)
        (self.folder / "headway.yaml").write_text(self.localised(config))
        shutil.copytree(CHECKOUT / "k8s", self.folder / "k8s")
        (self.folder / "deployment.yaml").write_text(yaml.safe_dump(_DEPLOYMENT))

        lengths = [5 + 37 * each % 300 for each in range(100)]
        lines = "".join(
            json.dumps({"prompt": f"Say {each} things.", "output_tokens": each}) + "\n" for each in lengths
        )
        for name in ("requests.jsonl", "traffic.jsonl"):
            (self.folder / name).write_text(lines)
        rows = "".join(f"{second},{2000 + each},{2 + each % 5}\n" for second, each in enumerate(lengths))
        (self.folder / "trace.csv").write_text(f"arrival_s,input_tokens,output_tokens\n{rows}")


def _is_ready(http, admin_address):
    try:
        return http.get(f"http://{admin_address}/readyz").is_success
    except httpx.TransportError:
        return False
