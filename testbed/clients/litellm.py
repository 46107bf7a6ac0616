"""LiteLLM's gateway."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from testbed.servers import INSTALL_DIR, Server

# Or it would fetch these from its makers at start.
_LOCAL_FILES = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
_PROGRAM = INSTALL_DIR / "litellm" / "env" / "bin" / "litellm"


class LiteLlm(Server):
    def __init__(self, config: Mapping[str, Any], program: Path = _PROGRAM) -> None:
        super().__init__()
        self._config, self._program = config, program

    def _prepare_folder(self) -> None:
        (self.folder / "litellm.yaml").write_text(yaml.safe_dump(dict(self._config)))

    def _command(self) -> list[str]:
        return [
            *(str(self._program), "--config", "litellm.yaml", "--num_workers", "1"),
            *("--host", "127.0.0.1", "--port", str(self.port)),
        ]

    def _environment(self) -> dict[str, str]:
        switches = ("LITELLM_TELEMETRY_DISABLED", *(f"LITELLM_LOCAL_{each}" for each in _LOCAL_FILES))
        return dict.fromkeys(switches, "True") | {"LITELLM_LOG": "ERROR", "HOME": str(self.folder)}

    def _ready_url(self) -> str:
        return f"{self.url}/health/liveliness"
