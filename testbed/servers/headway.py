"""`headway serve`, with its records and metrics."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from testbed.servers.ports import free_port
from testbed.servers.process import POLL_S, Server
from testbed.servers.scraping import sample_values


class Headway(Server):
    """`headway serve` in front of the given backends, or of those that `config` names."""

    def __init__(
        self,
        *backend_urls: str,
        flags: Sequence[str] = (),
        config: Mapping[str, Any] | None = None,
        environment: Mapping[str, str] | None = None,
        program: Sequence[str] = (sys.executable, "-m", "sidecar"),
    ) -> None:
        if not backend_urls and "backends" not in (config or {}):
            raise ValueError("name a backend: the default is the developer's own Ollama")
        super().__init__(environment)
        self._admin_port = free_port()
        self.admin_url = f"http://127.0.0.1:{self._admin_port}"
        self._backend_urls = backend_urls
        self._flags = flags
        self._config = config
        self._program = program

    def records(self) -> list[dict[str, Any]]:
        """The log record of each request that has settled, oldest first."""
        *whole_lines, _ = self.log.split("\n")
        entries = (json.loads(line) for line in whole_lines if line.startswith("{"))
        return [entry for entry in entries if "outcome" in entry]

    def record(self, request_id: str, timeout_s: float = 10.0) -> dict[str, Any]:
        """One request's record, which may be written just after its client has the last byte."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            for record in self.records():
                if record["id"] == request_id:
                    return record
            time.sleep(POLL_S)
        raise TimeoutError(f"no record of request {request_id}. The log ends:\n{self.log[-2000:]}")

    def metric(self, name: str, **labels: str) -> list[float]:
        """The values of the samples called `name` that have these labels, among others."""
        return sample_values(self.admin_url, name, labels)

    def _prepare_folder(self) -> None:
        if self._config is not None:
            (self.folder / "headway.yaml").write_text(yaml.safe_dump(dict(self._config)))

    def _command(self) -> list[str]:
        return [
            *self._program,
            "serve",
            *(word for url in self._backend_urls for word in ("--backend", url)),
            *("--listen", f"127.0.0.1:{self.port}", "--admin-listen", f"127.0.0.1:{self._admin_port}"),
            *(["--config", "headway.yaml"] if self._config is not None else []),
            *self._flags,
        ]

    def _environment(self) -> dict[str, str]:
        # Whatever it keeps between runs must not mix with the developer's own.
        return {"XDG_STATE_HOME": str(self.folder / "state")}

    def _ready_url(self) -> str:
        return f"{self.admin_url}/readyz"
