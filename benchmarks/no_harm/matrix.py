"""Which workload runs before which backend."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.no_harm.backends import (
    HOSTED,
    LLAMA_CPP_PYTHON,
    LLAMA_SERVER,
    OLLAMA,
    SIMULATED_OLLAMA,
    VLLM,
    Backend,
)
from benchmarks.no_harm.client import Workload
from benchmarks.no_harm.hosted import HostedSpec
from benchmarks.no_harm.stand_in import Spec, StandIn
from benchmarks.no_harm.workloads import Traffic
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.slot_engine import EngineSpec


@dataclass(frozen=True, slots=True)
class Cell:
    backend: Backend
    name: str  # of the workload
    workload: Workload
    cold: bool = False  # no model is loaded at the start
    cpu_heavy: bool = False  # although its backend is simulated

    @property
    def runs_alone(self) -> bool:
        return self.cpu_heavy or not self.backend.simulated

    @property
    def title(self) -> str:
        return f"{self.name} on {self.backend.name}"


def cells(seed: int) -> list[Cell]:
    backends = (OLLAMA, LLAMA_SERVER, LLAMA_CPP_PYTHON, VLLM, HOSTED)
    return [
        *(cell for backend in backends for cell in _common(Traffic(backend, seed))),
        *(cell for backend in (OLLAMA, SIMULATED_OLLAMA) for cell in _loading(Traffic(backend, seed))),
        *_hard_cases(seed),
    ]


def _common(traffic: Traffic) -> Iterator[Cell]:
    backend = traffic.backend
    streamed = functools.partial(traffic.bodies, stream=backend.streams_together)
    yield Cell(backend, "burst-alike", traffic.burst(traffic.bodies(stream=False)))
    yield Cell(backend, "burst-mixed", traffic.burst(streamed(mixed=True)))
    yield Cell(backend, "open-mixed", traffic.open_loop(streamed(mixed=True)))
    yield Cell(backend, "closed-alike", traffic.closed_loop(traffic.bodies(stream=False)))
    yield Cell(backend, "closed-mixed", traffic.closed_loop(streamed(mixed=True)))
    yield Cell(backend, "shared-prefix", traffic.closed_loop(streamed(shared_tokens=backend.prefix_tokens)))


def _loading(traffic: Traffic) -> Iterator[Cell]:
    backend = traffic.backend
    yield Cell(backend, "cold-load", traffic.burst(traffic.bodies(mixed=True)), cold=True)
    yield Cell(backend, "several-models", traffic.closed_loop(traffic.bodies(models=backend.models)))


def _hard_cases(seed: int) -> Iterator[Cell]:
    """Each of these has caught a fault."""

    # Every request waits for longer than its first-token target, and the run outlasts the bound.
    traffic = Traffic(replace(VLLM, clients=200, busy_s=80), seed)
    yield Cell(traffic.backend, "200-clients", traffic.closed_loop(traffic.bodies()))

    # Seven copies of the prefix would overfill the KV cache. The engine stores it once, and reads it once a
    # step, as vLLM's cascade attention does, so a smaller batch costs throughput.
    cascading = _with_engine(VLLM, BatchingSpec(kv_tokens=53_248, step_s=0.1, kv_read_s=1e-9))
    traffic = Traffic(replace(cascading, clients=64, answer_tokens=10), seed)
    bodies = traffic.bodies(1280, shared_tokens=8000, stream=False)
    yield Cell(traffic.backend, "shared-8k-prefix", traffic.closed_loop(bodies), cpu_heavy=True)

    # Requests of 0.2 s, on an engine far faster than a proxy that has just started assumes.
    fast = _with_engine(SIMULATED_OLLAMA, EngineSpec(2, 20_000, 1000, batch_slowdown=0, slots_per_model=True))
    traffic = Traffic(replace(fast, answer_tokens=200), seed)
    yield Cell(traffic.backend, "fresh-start", traffic.closed_loop(traffic.bodies(300, stream=False)))

    # Eight fit at once and an answer takes 0.15 s, so the engine sets the pace, not the client's CPU.
    models = [f"model-{number}" for number in range(500)]
    library = replace(SIMULATED_OLLAMA, models=models, answer_tokens=8)
    swapping = EngineSpec(slots_per_model=True, max_resident_models=8, load_s=0.02)
    traffic = Traffic(_with_engine(library, swapping), seed)
    bodies = traffic.bodies(500, models=models, stream=False)
    yield Cell(traffic.backend, "500-models", traffic.burst(bodies))

    for path, status in (("/api/version", 502), ("/v1/models", 503)):
        gateway = _with_engine(HOSTED, HostedSpec(first_token_s=1, tokens_per_s=30, broken={path: status}))
        traffic = Traffic(gateway, seed)
        yield Cell(gateway, f"gateway-{status}", traffic.burst(traffic.bodies(20, stream=False)))

    traffic = Traffic(_with_engine(HOSTED, HostedSpec(first_token_s=3, tokens_per_s=60)), seed)
    yield Cell(traffic.backend, "slow-first-token", traffic.closed_loop(traffic.bodies(320, own_tokens=4000)))

    traffic = Traffic(replace(LLAMA_CPP_PYTHON, answer_tokens=350), seed)
    yield Cell(traffic.backend, "long-stream", traffic.burst(traffic.bodies(1)))


def _with_engine(backend: Backend, spec: Spec) -> Backend:
    return replace(backend, create=functools.partial(StandIn, spec, backend.models))
