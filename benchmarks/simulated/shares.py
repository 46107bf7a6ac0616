"""The tables of what each tenant and class gets."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from benchmarks.simulated.runs import Data, Table, run
from policies.estimates.length import Length
from policies.job import Quota, ServiceClass
from policies.queueing.fairness import ALLOWANCE_REQUESTS
from policies.simulation import workload
from policies.simulation.call import SimulatedRow
from policies.simulation.workload import Request
from predictor import Prompt, Turn, load_predictor

HOUR_S = 3600.0
SEEDS = range(10)


def backend_s(rows: Iterable[SimulatedRow], tenant: str, since_s: float, until_s: float) -> float:
    return sum(
        max(min(row.arrival_s + row.latency_s, until_s) - max(row.arrival_s + row.queue_s, since_s), 0)
        for row in rows
        if row.tenant == tenant
    )


def backlogged(requests: Sequence[Request], tenant: str, weight: float = 1.0) -> list[list[Request]]:
    """Eight clients, each with a request always outstanding."""
    owned = [replace(request, tenant=tenant, quota=Quota(weight)) for request in requests]
    return [owned[client::8] for client in range(8)]


def scaled(request: Request, factor: float) -> Request:
    old = request.length
    return replace(
        request,
        prompt_tokens=math.ceil(factor * request.prompt_tokens),
        output_tokens=math.ceil(factor * request.output_tokens),
        length=Length(factor * old.low, factor * old.median, 2 * factor * old.mean, factor * old.mean),
    )


def tenants(data: Data) -> Table:
    yield "The tenant of weight 1 sends", "Median error", "Worst", "Seeds within 5%", "Longest request"
    terse = Length(*load_predictor().predict(Prompt([Turn("user", "Answer yes or no, in one word.")])))
    weights, window_s = {"odd": 1.0, "two": 2.0, "three": 3.0}, 4 * HOUR_S

    def trial(size: float, others_size: float, length: Length | None, seed: int) -> tuple[float, float]:
        """The largest error of any tenant, and the longest request."""
        clients = []
        for number, (tenant, weight) in enumerate(weights.items()):
            factor = size if tenant == "odd" else others_size
            requests = data.real(round(600 * weight / factor), 3 * seed + number)
            if factor != 1:
                requests = [scaled(request, factor) for request in requests]
            if length and tenant == "odd":
                requests = [replace(request, length=length) for request in requests]
            clients += backlogged(requests, tenant, weight)
        rows = run("fair", workload.closed_loops(clients)).rows
        due_s = window_s / sum(weights.values())
        errors = (
            backend_s(rows, name, 0, window_s) / (due_s * weight) - 1 for name, weight in weights.items()
        )
        longest_s = max(row.backend_s for row in rows if row.arrival_s + row.queue_s < window_s)
        return max(map(abs, errors)), longest_s

    cases: dict[str, tuple[float, float, Length | None]] = {
        "Real requests, as the others do": (1, 1, None),
        f"Real requests, all forecast at {terse.mean:.0f} tokens": (1, 1, terse),
        "Real requests, while the others' are a tenth the size": (1, 0.1, None),
        "Requests ten times the real size": (10, 1, None),
    }
    for name, case in cases.items():
        errors, longest_s = zip(*(trial(*case, seed) for seed in SEEDS), strict=True)
        within = f"{sum(error <= 0.05 for error in errors)} of {len(errors)}"
        yield (
            name,
            f"{statistics.median(errors):.1%}",
            f"{max(errors):.1%}",
            within,
            f"{max(longest_s):,.0f} s",
        )


def allowance(data: Data) -> Table:
    yield "Idle for", f"Lead over the next hour, in typical requests (allowance: {ALLOWANCE_REQUESTS})"
    for hours in (0.5, 1, 3):
        leads = []
        for seed in SEEDS:
            busy, back_s = data.real(2500, 2 * seed), hours * HOUR_S
            late = [replace(request, arrival_s=back_s) for request in data.real(600, 2 * seed + 1)]
            clients = [
                *backlogged(busy, "busy"),
                *backlogged(late, "idle"),
                [replace(busy[0], tenant="idle")],
            ]
            rows = run("fair", workload.closed_loops(clients)).rows
            idle_s, busy_s = (backend_s(rows, name, back_s, back_s + HOUR_S) for name in ("idle", "busy"))
            leads.append((idle_s - busy_s) / statistics.fmean(row.backend_s for row in rows))
        yield f"{hours:g} h", f"{statistics.fmean(leads):.1f} (from {min(leads):.1f} to {max(leads):.1f})"


def flood(data: Data) -> Table:
    yield "Policy", "Interactive requests that were next to run", "Their median wait"
    batch = [replace(each, tenant="nightly", service_class=ServiceClass.BATCH) for each in data.real(1000, 0)]
    chat = [replace(each, arrival_s=30, service_class=ServiceClass.INTERACTIVE) for each in data.real(100, 1)]
    for policy in ("fifo", "weighted", "fair"):
        rows = run(policy, workload.closed_loops([chat], think_s=30) + batch).rows
        starts_s = [row.arrival_s + row.queue_s for row in rows[len(chat) :]]
        during = [row for row in rows[: len(chat)] if row.arrival_s < max(starts_s)]
        passed = Counter(any(0 < at_s - row.arrival_s < row.queue_s for at_s in starts_s) for row in during)
        wait_s = statistics.median(row.queue_s for row in during)
        yield f"`{policy}`", f"{passed[False]} of {len(during)}", f"{wait_s:,.1f} s"
