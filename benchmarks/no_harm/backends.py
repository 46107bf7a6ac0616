"""The backends, each with the amount of traffic that suits it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.no_harm.hosted import HostedSpec
from benchmarks.no_harm.stand_in import StandIn
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.slot_engine import EngineSpec
from sidecar.tools.demo.server import MODEL
from testbed import servers


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    name: str
    create: Callable[[], servers.Server]
    simulated: bool
    models: Sequence[str]
    answer_tokens: int  # the mean
    requests_per_s: float  # about the most that it serves; a real engine's is for one core of a cloud machine
    busy_s: float  # about how long a workload lasts
    clients: int  # of a closed loop: enough to keep a queue
    prefix_tokens: int  # of a shared system prompt
    streams_together: bool = True  # False if it ends a stream when another request comes


def _real(
    name: str,
    create: Callable[[], servers.Server],
    *,
    requests_per_s: float,
    clients: int,
    models: Sequence[str] = ("smol",),
    streams_together: bool = True,
) -> Backend:
    return Backend(
        name=name,
        create=create,
        simulated=False,
        models=models,
        answer_tokens=20,
        requests_per_s=requests_per_s,
        busy_s=15,
        clients=clients,
        prefix_tokens=100,
        streams_together=streams_together,
    )


OLLAMA = _real("ollama", servers.Ollama, requests_per_s=2.0, clients=4, models=("smol", "smol-b"))
LLAMA_SERVER = _real(
    "llama-server", functools.partial(servers.LlamaServer, slots=4), requests_per_s=1.5, clients=8
)
LLAMA_CPP_PYTHON = _real(
    "llama-cpp-python",
    servers.LlamaCppPython,
    requests_per_s=1.0,
    clients=4,
    streams_together=False,
)

VLLM = Backend(
    name="vllm",
    create=functools.partial(StandIn, BatchingSpec(max_running=16).scaled(0.2)),
    simulated=True,
    models=(MODEL,),
    answer_tokens=40,
    requests_per_s=13,
    busy_s=60,
    clients=48,
    prefix_tokens=1000,
)

HOSTED = Backend(
    name="hosted",
    create=functools.partial(StandIn, HostedSpec(first_token_s=2, tokens_per_s=25, jitter=0.5)),
    simulated=True,
    models=(MODEL,),
    answer_tokens=60,
    requests_per_s=8,
    busy_s=20,
    clients=40,
    prefix_tokens=1000,
)

_MODELS = ("first", "second", "third")
SIMULATED_OLLAMA = Backend(
    name="ollama-stand-in",
    create=functools.partial(
        StandIn, EngineSpec(slots=2, slots_per_model=True, max_resident_models=2, load_s=2), _MODELS
    ),
    simulated=True,
    models=_MODELS,
    answer_tokens=40,
    requests_per_s=2.2,
    busy_s=25,
    clients=8,
    prefix_tokens=1000,
)
