"""The tables of how long requests take under each policy."""

import random
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace

from scipy.stats import kendalltau

from benchmarks.fleet_simulated import TRACES
from benchmarks.simulated.runs import ENGINE, Data, Table, run
from policies.config import UNLIMITED, PauseConfig
from policies.job import ServiceClass
from policies.ordering import POLICIES, Fair
from policies.queue_key import QueueKey
from policies.simulation import workload
from policies.simulation.call import SimulatedRow
from policies.simulation.report import SHORT_TOKENS, Spread, spread
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.workload import Request
from sidecar.config import Settings
from sidecar.tools.simulate.comparison import ORACLE
from sidecar.tools.simulate.forecasts import KENDALL_TAU
from sidecar.tools.simulate.sources import read_source

OLLAMA = replace(ENGINE, slots_per_model=True, max_resident_models=1, load_s=5.0, prompt_cache=True)
CLASSES = (ServiceClass.INTERACTIVE, ServiceClass.STANDARD, ServiceClass.BATCH)
LOAD, OVERLOAD = 0.74, 2.0


def latency(rows: Iterable[SimulatedRow]) -> Spread:
    found = spread(row.latency_s for row in rows)
    assert found
    return found


def short(rows: Iterable[SimulatedRow]) -> Iterator[SimulatedRow]:
    return (row for row in rows if row.output_tokens < SHORT_TOKENS)


def among_tenants(tenants: int, requests: Iterable[Request], seed: int) -> list[Request]:
    rng = random.Random(f"tenants {seed}")
    return [replace(request, tenant=str(rng.randrange(tenants))) for request in requests]


def real_prompts(data: Data) -> Table:
    yield "Policy", "Bursts: short p50", f"Load {LOAD}: short p50", "mean", "p99"
    bursts = [data.real(100, seed) for seed in range(200)]
    steady = workload.as_poisson(data.real(100_000, seed=0), LOAD, ENGINE, seed=0)

    def figures(policy: str, tenants: int) -> list[float]:
        runs = (run(policy, among_tenants(tenants, burst, seed)) for seed, burst in enumerate(bursts))
        rows = run(policy, among_tenants(tenants, steady, seed=0)).rows
        in_bursts, overall = latency(short(row for each in runs for row in each.rows)), latency(rows)
        return [in_bursts.p50, latency(short(rows)).p50, overall.mean, overall.p99]

    fifo = figures("fifo", 1)
    yield "`fifo`", *(f"{seconds:.1f} s" for seconds in fifo)
    for policy, tenants in (("fair", 1), ("fair", 20), ("sjf", 1), (ORACLE, 1)):
        ratios = (f"{ours / theirs:.3f}" for ours, theirs in zip(figures(policy, tenants), fifo, strict=True))
        yield f"`{policy}`" + f", {tenants} tenants" * (tenants > 1), *ratios
    yield "Target for `fair`", "0.25", "0.53", "", "1.06"


def pausing(data: Data) -> Table:
    yield (
        "Workload",
        "Short p50 to `fifo`",
        "p99 to `fifo`",
        "Mean to `--preempt off`",
        "Extra work",
        "Pauses a request",
    )
    real = data.real(100_000, seed=0)
    workloads = {
        "As above": (real, ENGINE),
        "Prefill only 4 times as fast as decode": (real[:30_000], replace(ENGINE, prefill_tokens_per_s=200)),
        "4,000 more tokens in every prompt": (
            [replace(each, prompt_tokens=each.prompt_tokens + 4000) for each in real[:30_000]],
            ENGINE,
        ),
    }
    for name, (requests, engine) in workloads.items():
        steady = workload.as_poisson(requests, LOAD, engine, seed=0)
        fifo, off = (run(policy, steady, engine).rows for policy in ("fifo", "fair"))
        rows = simulate(steady, engine, Fair(replace(UNLIMITED, pausing=PauseConfig()))).rows
        yield (
            name,
            f"{latency(short(rows)).p50 / latency(short(fifo)).p50:.3f}",
            f"{latency(rows).p99 / latency(fifo).p99:.3f}",
            f"{latency(rows).mean / latency(off).mean:.3f}",
            f"{sum(row.backend_s for row in rows) / sum(row.backend_s for row in off) - 1:.1%}",
            f"{statistics.fmean(row.pauses for row in rows):.3f}",
        )


def overloaded(data: Data, load: float) -> list[Request]:
    rng = random.Random("overload")
    drawn = rng.sample([request for source in data.sources.values() for request in source], 3000)
    in_classes = [replace(request, service_class=rng.choice(CLASSES)) for request in drawn]
    return workload.as_poisson(in_classes, load, ENGINE, seed=0)


def overload(data: Data) -> Table:
    yield "Policy", "All: p50 / p99", *(f"{name}: p50 / p99" for name in CLASSES), "p50 to `fifo`"
    runs = {policy: run(policy, overloaded(data, OVERLOAD)).rows for policy in (*POLICIES, ORACLE)}
    for policy, rows in runs.items():
        groups = [rows, *([row for row in rows if row.service_class is name] for name in CLASSES)]
        cells = (f"{each.p50:,.0f} / {each.p99:,.0f}" for each in map(latency, groups))
        yield f"`{policy}`", *cells, f"{latency(rows).p50 / latency(runs['fifo']).p50:.3f}"


def overload_levels(data: Data) -> Table:
    loads = (1.1, 1.5, 4.0, 10.0, 1000.0)
    yield "Load", *(f"{load:,g}" for load in loads)
    medians = (
        [latency(run(name, overloaded(data, load)).rows).p50 for name in ("sjf", "fifo")] for load in loads
    )
    yield "`sjf` p50 to `fifo`", *(f"{sjf / fifo:.3f}" for sjf, fifo in medians)


def warmth(_: Data) -> Table:
    yield "Workload", "Direct: loads", "seconds", "`fair`: loads", "seconds"

    def chat(model: str = "", variant: str = "", arrival_s: float = 0.0) -> Request:
        length = workload.exactly(100)
        return Request(
            prompt_tokens=50,
            output_tokens=100,
            length=length,
            queue_key=QueueKey(model, variant),
            arrival_s=arrival_s,
        )

    agents = [
        [replace(chat(), prompt_tokens=20_000 + 300 * step, session=name) for step in range(12)]
        for name in "ab"
    ]
    workloads = {
        "40 requests at once, alternating two models": [chat(model) for model in "ab" * 20],
        "The same with two `num_ctx` values": [chat("a", variant) for variant in "ab" * 20],
        "Two 20-step agents, each on its own model": workload.closed_loops(
            [[chat(model)] * 20 for model in "ab"], think_s=0.5
        ),
        "Two 12-step agents with 20,000-token prompts, and 8 chats": [
            *workload.closed_loops(agents, think_s=0.5),
            *(chat(arrival_s=15.0 * number) for number in range(1, 9)),
        ],
    }
    for name, requests in workloads.items():
        cells = []
        for result in (simulate_direct(requests, OLLAMA), simulate(requests, OLLAMA, Fair(UNLIMITED))):
            cells += [str(result.loads), f"{max(row.arrival_s + row.latency_s for row in result.rows):.0f}"]
        yield name, *cells


def traces(data: Data) -> Table:
    policies, engine = ("fair", "sjf", ORACLE), replace(ENGINE, slots=8, prefill_tokens_per_s=10_000)
    yield "Trace", "`fifo`: p50 / mean / p99", *(f"`{policy}`" for policy in policies)
    for path in sorted(data.folder / "traces" / trace.file for trace in TRACES.values()):
        requests = workload.at_load(read_source([str(path)], Settings()).requests, LOAD, engine)
        fifo, *others = (latency(run(policy, requests, engine).rows) for policy in ("fifo", *policies))
        ratios = (
            f"{x.p50 / fifo.p50:.2f} / {x.mean / fifo.mean:.2f} / {x.p99 / fifo.p99:.2f}" for x in others
        )
        yield path.name.split(".")[0], f"{fifo.p50:.1f} / {fifo.mean:.1f} / {fifo.p99:.1f} s", *ratios


def forecasts(data: Data) -> Table:
    requests = data.real(10_000, seed=0)
    means, truths = [each.length.mean for each in requests], [each.output_tokens for each in requests]
    yield "Kendall's tau of the bundled predictor, on real prompts", "Of drawn forecasts"
    yield f"{kendalltau(means, truths).statistic:.2f}", f"{KENDALL_TAU:.2f}"
