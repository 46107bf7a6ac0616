"""Time to first token through Headway and through vllm-router's cache_aware policy, on simulated vLLMs.

    python -m benchmarks.fleet_mock

Both run with their defaults. Each run has a fresh fleet of four engines, at a quarter of an H100's speed and
with 65,536 tokens of KV cache. In a round both get the same requests (see `fleet_workload`), and they take
turns to go first. Routed by least requests, this fleet's queues start to grow at about 24 requests a second.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import click
from rich.console import Console
from rich.table import Table

from benchmarks.fleet_workload import shared_prefix_workload
from benchmarks.peers.fronts import VllmRouter
from policies.simulation.report import Row, group
from sidecar.tools.bench.endpoint import Endpoint
from sidecar.tools.bench.replay import replay
from sidecar.tools.bench.workload import Request
from sidecar.tools.demo.server import MODEL
from testbed import servers

_ENGINES, _SPEED, _KV_TOKENS = 4, 0.25, 65_536
_TIMEOUT_S = 60.0


class _Fleet(servers.Server):
    def __init__(self) -> None:
        super().__init__()
        self._ports = [*(servers.free_port() for _ in range(_ENGINES - 1)), self.port]  # ours starts last
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]

    def total(self, name: str) -> float:
        return sum(sum(servers.sample_values(url, name, {})) for url in self.urls)

    def _command(self) -> list[str]:
        ports = (f"--port={port}" for port in self._ports)
        return [
            sys.executable,
            "-m",
            "sidecar.demo",
            f"--speed={_SPEED}",
            f"--kv-tokens={_KV_TOKENS}",
            *ports,
        ]

    def _ready_url(self) -> str:
        return f"{self.url}/health"


@dataclass(slots=True)
class _Result:
    """Of one side's runs, each from the end of its warm-up."""

    rounds: list[list[Row]] = field(default_factory=list)
    prefix_queries: float = 0
    prefix_hits: float = 0
    cores: float = 0  # the most that the client, the router and the fleet used together in a run


async def _run(
    front: servers.Server, fleet: _Fleet, workload: Sequence[Request], warm_up_s: float, result: _Result
) -> None:
    def counters() -> tuple[float, float]:
        return fleet.total("vllm:prefix_cache_queries_total"), fleet.total("vllm:prefix_cache_hits_total")

    def cpu_s() -> float:
        return time.process_time() + front.cpu_s() + fleet.cpu_s()

    began_s, began_cpu_s = time.monotonic(), cpu_s()
    replaying = asyncio.create_task(replay(Endpoint(front.url, MODEL, timeout_s=_TIMEOUT_S), workload))
    await asyncio.sleep(warm_up_s)
    early_queries, early_hits = await asyncio.to_thread(counters)
    result.rounds.append([row for row in await replaying if row.arrival_s >= warm_up_s])
    result.cores = max(result.cores, (cpu_s() - began_cpu_s) / (time.monotonic() - began_s))
    queries, hits = counters()
    result.prefix_queries += queries - early_queries
    result.prefix_hits += hits - early_hits


def _figures(result: _Result) -> dict[str, str]:
    rows = [row for rows in result.rounds for row in rows]
    answered = [row for row in rows if row.error is None]
    overall = group(answered)
    if overall.ttft_s is None or overall.latency_s is None:
        raise click.ClickException(f"nothing was answered: {rows[0].error if rows else 'nothing was sent'}")
    rounds = [group([row for row in rows if row.error is None]).ttft_s for rows in result.rounds]
    return {
        "requests": str(len(rows)),
        "failed, and left out below": str(len(rows) - len(answered)),
        "mean TTFT, ms": f"{overall.ttft_s.mean * 1000:.0f}",
        "p50 TTFT, ms": f"{overall.ttft_s.p50 * 1000:.0f}",
        "p99 TTFT, ms": f"{overall.ttft_s.p99 * 1000:.0f}",
        "mean latency, s": f"{overall.latency_s.mean:.2f}",
        "prefix hit rate": f"{result.prefix_hits / result.prefix_queries:.1%}",
        "mean / p99 TTFT by round": "\n".join(
            f"{ttft_s.mean * 1000:.0f} / {ttft_s.p99 * 1000:.0f}" if ttft_s else "-" for ttft_s in rounds
        ),
        "cores used by all": f"{result.cores:.2f}",
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rate", type=click.FloatRange(min=0, min_open=True), default=20.0, help="Requests a second.")
@click.option("--warm-up-s", type=click.FloatRange(min=0), default=10.0, help="Sent, but not counted.")
@click.option("--measure-s", type=click.FloatRange(min=1), default=20.0)
@click.option("--rounds", type=click.IntRange(min=1), default=2)
def main(rate: float, warm_up_s: float, measure_s: float, rounds: int) -> None:
    fronts: dict[str, Callable[[list[str]], servers.Server]] = {
        "vllm-router": lambda urls: VllmRouter(*urls, policy="cache_aware"),
        "headway": lambda urls: servers.Headway(*urls),
    }
    results = {name: _Result() for name in fronts}
    for seed in range(rounds):
        workload = shared_prefix_workload(rate, warm_up_s + measure_s, seed)
        for name in reversed(fronts) if seed % 2 else fronts:
            with _Fleet() as fleet, fronts[name](fleet.urls) as front:
                asyncio.run(_run(front, fleet, workload, warm_up_s, results[name]))
    columns = [_figures(result) for result in results.values()]
    table = Table("simulated engines", *results)
    for figure in columns[0]:
        table.add_row(figure, *(column[figure] for column in columns))
    Console().print(table)


if __name__ == "__main__":
    main()
