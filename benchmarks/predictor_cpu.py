"""CPU for one forecast (features and inference), against what vllm-router spends forwarding one request.

    python -m benchmarks.predictor_cpu DATA_DIR

The 2 KB requests are real ones from DATA_DIR. Both sides are measured twice: busy, and with requests
5 ms apart, when every cache is cold.
"""

import asyncio
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import orjson
from rich.console import Console
from rich.table import Table

from benchmarks.peers.fronts import Mock, VllmRouter
from predictor import Predictor, Prompt, load_predictor
from sidecar.protocols import read_prompt
from sidecar.tools.records import read_records

_ROUNDS = 3
_CONNECTIONS = 32
_GAP_S = 0.005
_REQUESTS = {"busy": 9600, "spaced": 600}


async def _read_message(reader: asyncio.StreamReader) -> bytes:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if b"transfer-encoding: chunked" in head:
        await reader.readuntil(b"0\r\n\r\n")
    else:
        await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0))
    return head


def _message(first_line: str, body: bytes) -> bytes:
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{first_line}\r\n{headers}\r\n\r\n".encode() + body


async def _client(port: int, bodies: Sequence[bytes], count: int, gap_s: float) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for body in itertools.islice(itertools.cycle(bodies), count):
        writer.write(_message("POST /v1/chat/completions HTTP/1.1", body))
        head = await _read_message(reader)
        if not head.startswith(b"http/1.1 200"):
            raise click.ClickException(f"the router answered {head.splitlines()[0]!r}")
        await asyncio.sleep(gap_s)
    writer.close()


async def _router_us(router: VllmRouter, bodies: Sequence[bytes], rate: str) -> float:
    connections, gap_s = (_CONNECTIONS, 0.0) if rate == "busy" else (1, _GAP_S)
    before_s = router.cpu_s()
    await asyncio.gather(
        *(_client(router.port, bodies, _REQUESTS[rate] // connections, gap_s) for _ in range(connections))
    )
    return (router.cpu_s() - before_s) / _REQUESTS[rate] * 1e6


def _forecast_us(predictor: Predictor, prompts: Sequence[Prompt], rate: str) -> float:
    spent_s = 0.0
    for prompt in itertools.islice(itertools.cycle(prompts), _REQUESTS[rate]):
        before_s = time.process_time()
        predictor.predict(prompt)
        spent_s += time.process_time() - before_s
        if rate == "spaced":
            time.sleep(_GAP_S)
    return spent_s / _REQUESTS[rate] * 1e6


def _workloads(bodies: list[dict[str, Any]]) -> dict[str, list[Prompt]]:
    prompts = [read_prompt(body) for body in bodies]
    # Each large request ends as a small one does, so that every field of the window is as varied.
    turns = [turn for prompt in prompts for turn in prompt.turns]
    history = list(itertools.accumulate(len(turn.text.encode()) for turn in turns * 8))
    many = (turns * 8)[: next(index for index, size in enumerate(history) if size >= 10**6)]
    filler = "\n".join(turn.text for turn in many)
    return {
        "forecast, 2 KB": prompts,
        "forecast, 1 MB in one turn": [
            read_prompt({"prompt": prompt.turns[0].text + filler + prompt.turns[-1].text})
            for prompt in prompts[::10]
        ],
        "forecast, 1 MB in many turns": [Prompt([*many, *prompt.turns]) for prompt in prompts[::10]],
    }


async def _measure(bodies: list[dict[str, Any]]) -> dict[str, dict[str, list[float]]]:
    predictor, workloads = load_predictor(), _workloads(bodies)
    encoded = [orjson.dumps(body) for body in bodies]
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with Mock() as mock, VllmRouter(mock.url) as router:
        for _, rate in itertools.product(range(_ROUNDS), _REQUESTS):
            results["vllm-router, 2 KB"][rate].append(await _router_us(router, encoded, rate))
            for name, prompts in workloads.items():
                results[name][rate].append(_forecast_us(predictor, prompts, rate))
    return results


@click.command(help=__doc__)
@click.argument("data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(data_dir: Path) -> None:
    lines = read_records(sorted(data_dir.glob("*.jsonl*")))
    requests = ({"model": line.body["model"], "messages": line.body["messages"]} for line in lines)
    bodies = [body for body in requests if 1800 <= len(orjson.dumps(body)) <= 2300]
    table = Table("CPU µs a request: median (range)", *_REQUESTS, caption=f"{len(bodies)} distinct requests")
    for name, rates in asyncio.run(_measure(bodies)).items():
        cells = (f"{statistics.median(us):.0f} ({min(us):.0f}-{max(us):.0f})" for us in rates.values())
        table.add_row(name, *cells)
    Console().print(table)


if __name__ == "__main__":
    main()
