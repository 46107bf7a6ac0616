"""Seeded random engines and traffic, for comparing the scheduler with going direct."""

import random
from dataclasses import dataclass, replace

from policies.job import ServiceClass
from policies.simulation import arrivals
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.simulator import simulate_direct
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import closed_loops
from sidecar.tools.simulate.forecasts import drawn_forecasts
from tests.policies.driving import request

CLASSES = (ServiceClass.INTERACTIVE, ServiceClass.STANDARD, ServiceClass.BATCH)


@dataclass
class Case:
    name: str
    engine: EngineSpec | BatchingSpec
    metrics: bool
    requests: list
    clients: int  # of a closed loop; 0 for an open one


def random_case(seed, *, exact, classes=False):
    """Unless `exact`, forecasts are as good as the bundled predictor's."""
    rng = random.Random(seed)
    engine, seats, models = _engine(rng)
    metrics, streams, mixed = rng.random() < 0.7, rng.random() < 0.7, rng.random() < 0.7
    shared_blocks = rng.choice([0, 0, 8]) if isinstance(engine, BatchingSpec) else 0
    prompt, answer = rng.choice([50, 500, 3000]), rng.choice([20, 100, 300])

    def tokens(median):
        return int(min(median * rng.lognormvariate(0, 0.9 if mixed else 0), 8 * median)) + 2

    requests = [
        request(
            tokens(answer),
            tokens(prompt) + 512 * shared_blocks,
            rng.choice(models),
            streams=streams,
            blocks=range(shared_blocks),
        )
        for _ in range(max(300, 12 * seats))
    ]
    if not exact:
        lengths = drawn_forecasts([each.output_tokens for each in requests], seed)
        requests = [replace(each, length=length) for each, length in zip(requests, lengths, strict=True)]

    loop, clients = rng.choice(["burst", "closed", 0.5, 0.9, 1.3]), 0
    if loop == "closed":
        clients = min(rng.choice([2, 2 * seats, 8 * seats]), len(requests) // 8)
        requests = closed_loops([requests[each::clients] for each in range(clients)], rng.choice([0, 0.2]))
    elif loop != "burst":
        per_s = len(requests) / max(row.latency_s for row in simulate_direct(requests, engine).rows)
        times_s = arrivals.poisson(loop * per_s, seed)
        requests = [replace(each, arrival_s=next(times_s)) for each in requests]
    if classes:
        requests = [
            replace(each, service_class=rng.choice(CLASSES), tenant=rng.choice("abc")) for each in requests
        ]
    name = (
        f"{type(engine).__name__} {seats=} {len(models)} models {metrics=} {streams=} {mixed=} "
        f"{prompt=} {answer=} {shared_blocks=} {loop=} {clients=}"
    )
    return Case(name, engine, metrics, requests, clients)


def _engine(rng):
    """With its seats, and the models that are asked of it."""
    if rng.random() < 0.6:
        seats = rng.choice([1, 4, 16, 64])
        spec = BatchingSpec(max_running=seats, kv_tokens=rng.choice([40_000, 400_000]))
        return spec.scaled(rng.choice([0.2, 1])), seats, [""]
    spec = EngineSpec(slots=rng.choice([1, 4]), decode_tokens_per_s=rng.choice([20, 200]))
    if rng.random() < 0.5:
        return spec, spec.slots, [""]
    spec = replace(spec, slots_per_model=True, max_resident_models=rng.choice([1, 2]), load_s=5.0)
    return spec, spec.slots, list("abc"[: rng.randint(1, 3)])
