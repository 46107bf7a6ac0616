"""A real Prometheus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx
import yaml

from testbed.servers.installation import PROMETHEUS
from testbed.servers.process import Server


class Prometheus(Server):
    """Scrapes one admin port, as the job `headway`, twice a second."""

    def __init__(self, admin_url: str, rule_files: Sequence[Path] = ()) -> None:
        super().__init__()
        self._config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
            "rule_files": [str(path) for path in rule_files],
            "scrape_configs": [
                {"job_name": "headway", "static_configs": [{"targets": [admin_url.removeprefix("http://")]}]}
            ],
        }

    def api(self, path: str, **params: str) -> Any:
        answer = httpx.get(f"{self.url}/api/v1/{path}", params=params, trust_env=False).json()
        if answer["status"] != "success":
            raise RuntimeError(f"Prometheus refused {params or path}: {answer['error']}")
        return answer["data"]

    def _prepare_folder(self) -> None:
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(self._config))

    def _command(self) -> list[str]:
        return [
            str(PROMETHEUS),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]

    def _ready_url(self) -> str:
        return f"{self.url}/-/ready"
