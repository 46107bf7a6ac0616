"""What a log of `headway serve` shows: the requests, and the engine that served them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from policies.estimates.length import UNFORECAST, Length
from policies.simulation.slot_engine import EngineSpec
from sidecar.tools.records import Record
from sidecar.tools.simulate.files import time_in, tokens_in

_JITTER_S = 0.02  # a line is stamped a little after its slot went to the next request
_FASTEST_TOKENS_PER_S = 1e6


@dataclass(frozen=True, slots=True)
class Entry:
    """A request that a backend worked on. One that was cut off counts as far as it got."""

    record: Record
    arrival_s: float
    started_s: float
    ended_s: float
    prompt_tokens: int
    output_tokens: int
    length: Length | None

    @property
    def cached_tokens(self) -> float:
        return min(self.record.optional_amount("cached_tokens") or 0.0, self.prompt_tokens)

    @property
    def paused_s(self) -> float:
        return self.record.amount("paused_ms") / 1000 if "paused_ms" in self.record.body else 0.0


def entries_in(records: Sequence[Record]) -> list[Entry]:
    """Leaves out the requests that never ran, since the log cannot know their size."""
    entries = []
    for record in records:
        prompt_tokens, output_tokens = tokens_in(record, "prompt_tokens"), tokens_in(record, "output_tokens")
        if prompt_tokens or output_tokens:
            ended_s = time_in(record, "time")
            arrival_s = ended_s - record.amount("total_ms") / 1000
            started_s = min(arrival_s + record.amount("queue_ms") / 1000, ended_s)
            entries.append(
                Entry(record, arrival_s, started_s, ended_s, prompt_tokens, output_tokens, _forecast(record))
            )
    return entries


def fitted_engine(
    entries: Sequence[Entry], *, slots_per_model: bool, prompt_cache: bool = False
) -> EngineSpec:
    """The speeds are those seen at the log's own batch sizes, so they include any slowdown."""
    tokens = np.array([(entry.prompt_tokens, max(entry.output_tokens - 1, 0)) for entry in entries], float)
    if prompt_cache:  # or the cache's gain would count twice
        tokens[:, 0] -= [entry.cached_tokens for entry in entries]
    seconds = np.array([max(entry.ended_s - entry.started_s - entry.paused_s, 0) for entry in entries])
    scale = np.sqrt(np.maximum(tokens.sum(axis=1), 1))  # or the longest few would decide
    s_per_token, _ = nnls(tokens / scale[:, None], seconds / scale)
    if (fitted_s := (tokens @ s_per_token).sum()) > 0:
        s_per_token *= seconds.sum() / fitted_s  # the total sets the load, on which waits depend most
    prefill, decode = (1 / np.maximum(s_per_token, 1 / _FASTEST_TOKENS_PER_S)).tolist()
    return EngineSpec(_most_at_once(entries, slots_per_model), prefill, decode, batch_slowdown=0.0)


def _most_at_once(entries: Sequence[Entry], per_model: bool) -> int:
    changes = sorted(
        (at_s, change, str(entry.record.body.get("model")) if per_model else "")
        for entry in entries
        # The log does not say when a paused request gave its slot up.
        if entry.ended_s - entry.started_s > 2 * _JITTER_S and not entry.paused_s
        for at_s, change in ((entry.started_s + _JITTER_S, 1), (entry.ended_s - _JITTER_S, -1))
    )
    running: Counter[str] = Counter()
    most = 1
    for _, change, model in changes:
        running[model] += change
        most = max(most, running[model])
    return most


def _forecast(record: Record) -> Length | None:
    """The log keeps only the median, so the spread around it is that of ordinary chat."""
    if record.body.get("predicted_tokens") is None:
        return None
    median = tokens_in(record, "predicted_tokens")
    low, mean = (median * tokens / UNFORECAST.median for tokens in (UNFORECAST.low, UNFORECAST.mean))
    return Length(low, median, 2 * mean, mean)
