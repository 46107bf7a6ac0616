"""Seeded workloads. Every answer has a fixed length, so both sides do the same work."""

import itertools
import random
import re
from collections.abc import Iterable, Sequence

from benchmarks.no_harm.backends import Backend
from benchmarks.no_harm.client import Body, ClosedLoop, OpenLoop, Workload
from policies.simulation import arrivals

_OPEN_LOAD = 0.8
_MIX = (0.25,) * 6 + (0.5, 1.0, 3.0, 4.0)  # of the mean, in every ten requests
# One token each, also by the usual guess of four bytes a token.
_WORDS = re.findall(r"\w+", "the old red fox cat dog owl sea sky sun day man boy car bus map key box cup hat")
_LONG_QUESTION = "Write a long story about the {}."


def filler(tokens: int, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS, k=tokens))


def chat(model: str, question: str, *, system: str = "", stream: bool) -> Body:
    turns = [{"role": "system", "content": system}] if system else []
    body = {"model": model, "messages": [*turns, {"role": "user", "content": question}], "stream": stream}
    return body | ({"stream_options": {"include_usage": True}} if stream else {})


class Traffic:
    """Makes the workloads for one backend."""

    def __init__(self, backend: Backend, seed: int) -> None:
        self.backend = backend
        self._seed = seed
        self._rng = random.Random(f"traffic {seed}")

    def bodies(
        self,
        count: int | None = None,
        *,
        mixed: bool = False,
        stream: bool = True,
        own_tokens: int = 0,
        shared_tokens: int = 0,
        models: Sequence[str] = (),
    ) -> list[Body]:
        """By default, as many as keep the backend busy for its time, all for its first model."""
        backend = self.backend
        count = count or round(backend.requests_per_s * backend.busy_s)
        shared = filler(shared_tokens, self._rng)
        factors = arrivals.shuffled(_MIX if mixed else [1.0], self._seed)
        names = arrivals.shuffled(models or backend.models[:1], self._seed)
        return [
            self._body(name, factor, shared or filler(own_tokens, self._rng), stream)
            for name, factor in itertools.islice(zip(names, factors, strict=False), count)
        ]

    def burst(self, bodies: Sequence[Body]) -> Workload:
        return _timed(bodies, arrivals.burst())

    def open_loop(self, bodies: Sequence[Body]) -> Workload:
        """Poisson arrivals at `_OPEN_LOAD`, of as many of the bodies as come in the same time."""
        rate_per_s = _OPEN_LOAD * self.backend.requests_per_s
        return _timed(bodies[: round(_OPEN_LOAD * len(bodies))], arrivals.poisson(rate_per_s, self._seed))

    def closed_loop(self, bodies: Sequence[Body]) -> Workload:
        return Workload(bodies, ClosedLoop(self.backend.clients))

    def _body(self, model: str, factor: float, system: str, stream: bool) -> Body:
        tokens, topic = round(factor * self.backend.answer_tokens), filler(4, self._rng)
        if not self.backend.simulated:  # only a limit can fix the length of a real answer
            body = chat(model, _LONG_QUESTION.format(topic), system=system, stream=stream)
            return {**body, "max_tokens": tokens, "temperature": 0}
        # A stand-in keeps the length to itself. The wording hints at it, and one time in five misleads.
        sounds_long = (factor >= 1) != (self._rng.random() < 0.2)
        question = (_LONG_QUESTION if sounds_long else "Briefly, what is the {}?").format(topic)
        return {**chat(model, question, system=system, stream=stream), "output_tokens": tokens}


def _timed(bodies: Sequence[Body], times_s: Iterable[float]) -> Workload:
    return Workload(bodies, OpenLoop(list(itertools.islice(times_s, len(bodies)))))
