"""Runs cells. Each has two new engines, one of them behind a new Headway, and both sides run at once."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
import httpx
import psutil

from benchmarks.no_harm import cores
from benchmarks.no_harm.client import Body, ClosedLoop, Workload, send, senders
from benchmarks.no_harm.matrix import Cell
from benchmarks.no_harm.verdict import NoReference, Verdict, judge
from benchmarks.no_harm.workloads import chat
from policies.simulation.report import Row
from testbed import servers

_STAGGER_S = 0.75  # between cells, whose first moments take the most CPU
_PATIENCE_S = 300.0
_READY_S = 3.0
_LONE_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Result:
    cell: Cell
    direct: Sequence[Row]
    other: Sequence[Row]
    verdict: Verdict


class Proxy(servers.Headway):
    """Before a backend with a broken model list it may never be ready, and is sent requests all the same."""

    def __init__(self, backend_url: str, checkout: Path) -> None:
        super().__init__(backend_url, environment={"PYTHONPATH": str(checkout.resolve())})
        self._alive_since_s: float | None = None

    def _is_ready(self, client: httpx.Client) -> bool:
        is_ready = super()._is_ready(client)
        self._alive_since_s = self._alive_since_s or time.monotonic()
        return is_ready or time.monotonic() - self._alive_since_s > _READY_S


@dataclass(frozen=True, slots=True)
class _Sides:
    cell: Cell
    engines: Sequence[servers.Server]
    front: servers.Server  # of the second engine


def run_together(cells: Sequence[Cell], checkout: Path | None) -> tuple[list[Result], float]:
    """With no `checkout` both sides are direct. Also returns how busy the machine was, from 0 to 1."""
    # Starting a server takes a core for seconds, so none starts or stops while any cell runs.
    with senders(2 * len(cells)) as clients, contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(3) as pool:
            started = list(pool.map(lambda cell: stack.enter_context(_started(cell, checkout)), cells))
        psutil.cpu_percent()
        runs = [
            [
                clients.submit(send, server.port, sides.cell.workload, _PATIENCE_S, place * _STAGGER_S)
                for server in (sides.engines[0], sides.front)
            ]
            for place, sides in enumerate(started)
        ]
        if not cells[0].backend.simulated:
            cores.swap_until(runs[0], *started[0].engines)
        with ThreadPoolExecutor(len(cells)) as pool:
            return list(pool.map(_result, started, runs)), psutil.cpu_percent() / 100


@contextlib.contextmanager
def _started(cell: Cell, checkout: Path | None) -> Iterator[_Sides]:
    def start_engine(_: int) -> servers.Server:
        engine = stack.enter_context(cell.backend.create())
        if not cell.cold:
            greeting = {**chat(cell.backend.models[0], "Hello", stream=False), "max_tokens": 1}
            _alone(engine, greeting)
        return engine

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            engines = list(pool.map(start_engine, range(2)))
        front = stack.enter_context(Proxy(engines[1].url, checkout)) if checkout else engines[1]
        yield _Sides(cell, engines, front)


def _result(sides: _Sides, runs: Sequence[Future[list[Row]]]) -> Result:
    cell, workload = sides.cell, sides.cell.workload
    direct, other = (each.result() for each in runs)
    sizes_s = _sizes_s(sides.engines[0], workload, direct)
    try:
        return Result(cell, direct, other, judge(direct, other, workload.loop, sizes_s))
    except NoReference as error:
        raise click.ClickException(f"{cell.title}: nothing was answered directly: {error}") from error


def _sizes_s(engine: servers.Server, workload: Workload, direct: Sequence[Row]) -> list[float]:
    """Each request's time alone, from the pace of one more. A workload's prompts are all of one length."""
    last = workload.bodies[max(direct, key=lambda row: row.arrival_s + row.latency_s).request]  # it is loaded
    *system, question = (turn["content"] for turn in last["messages"])
    body = chat(last["model"], f"Now: {question}", system="".join(system), stream=True)
    lone = _alone(engine, {**last, **body, "max_tokens": _LONE_TOKENS})
    first_token_s = lone.ttft_s or lone.latency_s
    token_s = (lone.latency_s - first_token_s) / max(lone.output_tokens - 1, 1)
    return [first_token_s + token_s * max(row.output_tokens - 1, 0) for row in direct]


def _alone(engine: servers.Server, body: Body) -> Row:
    (row,) = send(engine.port, Workload([body], ClosedLoop(1)), _PATIENCE_S)
    if row.error:
        raise click.ClickException(f"{type(engine).__name__} failed a lone request: {row.error}")
    return row
