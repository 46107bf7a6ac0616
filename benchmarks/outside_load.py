"""guidellm, an outside load tool, against a real llama-server: directly, and through Headway.

    python -m benchmarks.outside_load

Each side has a new engine and gets the same seeded draw of `headway bench`'s prompts and answer lengths.
It exits 1 unless nothing fails, and both of guidellm's reports and Headway's own records give the same
requests with the same token counts. guidellm is installed on first use, beside the engines. It needs
PyTorch: to be spared the CUDA build, name PyTorch's CPU index in PIP_EXTRA_INDEX_URL.
"""

import json
import random
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from sidecar.tools.bench.workload import bundled_bodies, plan
from testbed import servers
from testbed.token_counts import Counts, faults, from_records, from_report

_GUIDELLM_VERSION, _TORCH = "0.8.1", "torch==2.13.0"
_MODEL = "smol"
_ANSWER_TOKENS = (4, 24)
_TIMEOUT_S_PER_REQUEST = 60
# With prompts from a file it needs no tokenizer, so every count is the server's own.
_OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")


def _workload(requests: int, seed: int) -> str:
    rng = random.Random(seed)
    lines = (
        {"prompt": request.body["prompt"], "output_tokens_count": rng.randint(*_ANSWER_TOKENS)}
        for request in plan(bundled_bodies(), requests, seed=seed)
    )
    return "".join(f"{json.dumps(line)}\n" for line in lines)


def _run_guidellm(program: Path, url: str, requests: int, streams: int, seed: int) -> Counts:
    environment = {
        name: value for name, value in servers.clean_environment().items() if not name.startswith("GUIDELLM_")
    }
    with tempfile.TemporaryDirectory(prefix="headway-guidellm-") as folder:
        Path(folder, "workload.jsonl").write_text(_workload(requests, seed))
        environment |= dict.fromkeys(_OFFLINE, "1") | {
            "HF_HOME": folder,
            "no_proxy": "127.0.0.1",
            "GUIDELLM__MAX_WORKER_PROCESSES": "1",  # each takes seconds to start
        }
        command = [
            *(str(program), "run", "--disable-console-interactive"),
            f"--backend=kind=openai_http,target={url},model={_MODEL},request_format=/v1/chat/completions",
            f"--profile=kind=concurrent,streams={streams}",
            f"--constraint=kind=max_requests,count={requests}",
            f"--constraint=kind=max_duration,seconds={_TIMEOUT_S_PER_REQUEST * requests}",
            f"--seed=kind=static,value={seed}",
            "--data=kind=json_file,path=workload.jsonl",
            "--output=kind=json,path=report.json",
        ]
        ran = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
        if ran.returncode:
            raise click.ClickException(f"guidellm failed. It ended:\n{(ran.stdout + ran.stderr)[-2000:]}")
        return from_report(json.loads(Path(folder, "report.json").read_bytes()))


def _table(views: Mapping[str, Counts]) -> Table:
    table = Table("", "answered", "errors", "prompt tokens", "output tokens")
    for name, counts in views.items():
        answers = list(counts.answered.elements())
        totals = sum(each.prompt for each in answers), sum(each.output for each in answers)
        table.add_row(name, *map(str, (len(answers), len(counts.errors), *totals)))
    return table


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--requests", type=click.IntRange(min=1), default=24)
@click.option("--streams", type=click.IntRange(min=1), default=4, help="Requests sent at once.")
@click.option("--slots", type=click.IntRange(min=1), default=2, help="Requests that the engine runs at once.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(requests: int, streams: int, slots: int, seed: int) -> None:
    if not servers.are_installed():
        raise click.ClickException(servers.NOT_INSTALLED)
    program = servers.pip_installed("guidellm", _GUIDELLM_VERSION, _TORCH)
    views = {}
    with servers.LlamaServer(slots=slots) as engine:
        views["guidellm, direct"] = _run_guidellm(program, engine.url, requests, streams, seed)
    with servers.LlamaServer(slots=slots) as engine, servers.Headway(engine.url) as headway:
        views["guidellm, Headway"] = _run_guidellm(program, headway.url, requests, streams, seed)
        headway.stop()  # so that its log is whole
        views["Headway's records"] = from_records(headway.records())
    Console().print(_table(views))
    if found := list(faults(views, requests)):
        raise click.ClickException("\n".join(found))


if __name__ == "__main__":
    main()
