"""Coding agents, each run once on one task."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from testbed.clients.model import CONTEXT_TOKENS, MODEL, NOTES
from testbed.servers import INSTALL_DIR

_TASK = f"Read {NOTES}, and say what is left to do."
_NOTES_TEXT = "".join(f"Item {number}: rename the parser's helper, and test it.\n" for number in range(20))


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: Mapping[str, str]
    files: Mapping[str, str] = field(default_factory=dict)  # in its home


def _codex(url: str) -> Launch:
    config = f"""
        model = "{MODEL}"
        model_provider = "headway"
        check_for_update_on_startup = false
        analytics.enabled = false
        features = {{ plugins = false, apps = false }}
        [model_providers.headway]
        name = "Headway"
        base_url = "{url}/v1"
    """
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "read-only", _TASK]
    return Launch(command, {}, {".codex/config.toml": config})


def _opencode(url: str) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {MODEL: {}},
    }
    config = {
        "provider": {"headway": provider},
        "enabled_providers": ["headway"],
        "permission": {"doom_loop": "allow"},  # the model makes the same call each time
    }
    switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    return Launch(
        ["opencode", "run", "--model", f"headway/{MODEL}", _TASK],
        {f"OPENCODE_DISABLE_{each}": "1" for each in switches} | {"npm_config_offline": "true"},
        {".config/opencode/opencode.json": json.dumps(config)},
    )


def _qwen_code(url: str) -> Launch:
    settings = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
    return Launch(
        ["qwen", "-p", _TASK],
        {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "ollama", "OPENAI_MODEL": MODEL},
        {".qwen/settings.json": json.dumps(settings)},
    )


def _claude_code(url: str) -> Launch:
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "ollama",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return Launch(["claude", "--model", MODEL, "-p", _TASK], environment)


def _aider(url: str) -> Launch:
    quiet = ("--no-git", "--no-check-update", "--no-analytics", "--no-show-model-warnings", "--no-pretty")
    known = {f"ollama_chat/{MODEL}": {"max_input_tokens": CONTEXT_TOKENS, "litellm_provider": "ollama_chat"}}
    return Launch(
        ["aider", "--model", f"ollama_chat/{MODEL}", *quiet, "--no-show-release-notes", "-m", _TASK, NOTES],
        {"OLLAMA_API_BASE": url, "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        {".aider.model.metadata.json": json.dumps(known)},  # or it would download a list of models
    )


AGENTS: dict[str, Callable[[str], Launch]] = {
    "codex": _codex,
    "opencode": _opencode,
    "qwen-code": _qwen_code,
    "claude-code": _claude_code,
    "aider": _aider,
}


def run_agent(name: str, url: str, timeout_s: float = 600.0) -> str:
    """What it printed. Raises RuntimeError if it fails."""
    launch = AGENTS[name](url)
    with tempfile.TemporaryDirectory(prefix="headway-client-", ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        for path, text in {**launch.files, f"project/{NOTES}": _NOTES_TEXT}.items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(text)
        programs = [str(INSTALL_DIR / each / "env" / "bin") for each in (name, "node")]
        # None of our own environment, which may hold the developer's keys for real services.
        environment = {"HOME": folder, "PATH": os.pathsep.join([*programs, os.defpath]), **launch.environment}
        with (home / "output").open("w+") as output:
            process = subprocess.Popen(
                launch.command,
                cwd=home / "project",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            printed = output.read()
    if process.wait():
        raise RuntimeError(f"{name} ended with status {process.returncode}. It printed:\n{printed[-3000:]}")
    return printed
