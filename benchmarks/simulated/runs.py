"""What every table starts from: the requests, the engine, and a run of one policy."""

import itertools
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from corpus.labels import REAL_PROMPTS
from policies.config import UNLIMITED
from policies.ordering import POLICIES, ShortestFirst
from policies.simulation import arrivals, workload
from policies.simulation.simulator import Result, simulate
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import Request
from sidecar.config import Settings
from sidecar.tools.simulate.comparison import ORACLE
from sidecar.tools.simulate.sources import read_source

ENGINE = EngineSpec(slots=1, prefill_tokens_per_s=2000, decode_tokens_per_s=50)

Table = Iterator[Sequence[str]]  # the headings, then the rows


class Data:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def sources(self) -> dict[str, list[Request]]:
        paths = sorted(self.folder.glob("test/*.jsonl.gz"))
        return {path.name.split(".")[0]: read_source([str(path)], Settings()).requests for path in paths}

    def real(self, count: int, seed: int) -> list[Request]:
        """The five files of real people's prompts, in equal parts."""
        files = [arrivals.shuffled(self.sources[name], seed) for name in REAL_PROMPTS]
        requests = [next(file) for file in itertools.islice(itertools.cycle(files), count)]
        random.Random(f"real {seed}").shuffle(requests)
        return requests


def run(policy: str, requests: Sequence[Request], engine: EngineSpec = ENGINE) -> Result:
    if policy == ORACLE:
        return simulate(workload.with_true_lengths(requests), engine, ShortestFirst(UNLIMITED))
    return simulate(requests, engine, POLICIES[policy](UNLIMITED))
