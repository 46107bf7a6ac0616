"""Checks our picture of an engine's cache against the hits that the engine reports.

An engine may lose what we think it has, as hybrid models do, or restore what we think it has lost, as one
that offloads does. Either way there is less to gain by keeping a prompt cached.
"""

from dataclasses import dataclass

_DECAY = 0.6  # for each sample that says anything of the share
_LEAST_TELLING_SHARE = 0.1  # of the prompts; a smaller part is lost in the rounding to blocks


@dataclass(slots=True)
class _Share:
    value: float
    tokens: float = 0.0

    def add(self, hit_tokens: float, tokens: float) -> None:
        self.tokens = (self.tokens or tokens) * _DECAY + tokens
        self.value += (min(max(hit_tokens, 0.0), tokens) - self.value * tokens) / self.tokens


@dataclass(slots=True)
class Expectation:
    """Of some prompts, in tokens."""

    prompt: float = 0.0
    cached: float = 0.0
    evicted: float = 0.0  # their runs had sent these before

    def add(self, other: "Expectation") -> None:
        self.prompt += other.prompt
        self.cached += other.cached
        self.evicted += other.evicted


class CacheCheck:
    def __init__(self, *, offloads: bool) -> None:
        self.kept = _Share(1.0)  # of what we thought cached
        self.restored = _Share(float(offloads))  # of what we thought evicted
        self._counters: tuple[float, float] | None = None  # as of the last sample
        self._since_sample = Expectation()

    @property
    def saved_share(self) -> float:
        """Of a prompt's prefill, by keeping it cached."""
        return max(self.kept.value - self.restored.value, 0.0)

    @property
    def has_counters(self) -> bool:
        return self._counters is not None

    def sample(self, expected: Expectation, hit_share: float) -> None:
        hit_tokens, least_tokens = hit_share * expected.prompt, _LEAST_TELLING_SHARE * expected.prompt
        if expected.evicted > least_tokens:
            self.restored.add(hit_tokens - expected.cached * self.kept.value, expected.evicted)
        if expected.cached > max(least_tokens, expected.evicted * self.restored.value):
            self.kept.add(hit_tokens - expected.evicted * self.restored.value, expected.cached)

    def sent(self, expected: Expectation) -> None:
        """For an engine that has counters."""
        self._since_sample.add(expected)

    def read_counters(self, counters: tuple[float, float] | None, sample_tokens: float) -> None:
        """The tokens that it has looked up and found. They lag, so a sample spans many prompts."""
        before = self._counters
        if counters and before and counters[0] >= before[0]:
            if self._since_sample.prompt < sample_tokens or counters[0] == before[0]:
                return
            self.sample(self._since_sample, (counters[1] - before[1]) / (counters[0] - before[0]))
        self._counters, self._since_sample = counters, Expectation()
