"""A run: the successive requests, or steps, of one agent or conversation. Each extends the last."""

import math
from dataclasses import dataclass, field

LONG_PROMPT_TOKENS = 512  # a shorter one is not worth keeping cached
_MIN_GAP_S = 0.01
_LATEST_WEIGHT = 0.3


@dataclass(slots=True)
class Gaps:
    """The typical time from an answer's end to the next request. A geometric mean, since a few are huge."""

    typical_s: float = math.inf

    def add(self, gap_s: float) -> None:
        gap_s = max(gap_s, _MIN_GAP_S)
        is_first = self.typical_s == math.inf
        self.typical_s = gap_s if is_first else self.typical_s * (gap_s / self.typical_s) ** _LATEST_WEIGHT


@dataclass(slots=True, eq=False, kw_only=True)
class Run:
    """Others may read it, and only the scheduler writes it."""

    number: int  # names it for people, since its session may be a client's text

    # Of its latest step.
    tenant: str = ""
    tenant_name: str = ""
    service_class: str = ""
    model: str = ""

    # Of its latest answer.
    backend: str | None = None
    ended_s: float = -math.inf
    called_tool: bool = False
    tokens: float = 0.0  # with its prompt

    # Totals.
    steps: int = 0  # answered
    served_s: float = 0.0
    waited_s: float = 0.0
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0  # of those: the engine's count, or else our estimate

    # Learned.
    growth_tokens: float = 0.0  # in a step
    repeated_share: float = 1.0  # how much of a prompt the next one begins with
    tool_gaps: Gaps = field(default_factory=Gaps)
    other_gaps: Gaps = field(default_factory=Gaps)  # a person's; or a tool's, if it is called in plain text

    @property
    def gaps(self) -> Gaps:
        """Those like the one that follows its latest answer."""
        return self.tool_gaps if self.called_tool else self.other_gaps

    def learn_step(self, prompt_tokens: float, repeated_tokens: float, gap_s: float) -> None:
        self.gaps.add(gap_s)
        weight = max(_LATEST_WEIGHT, 1 / self.steps)
        self.growth_tokens += weight * (max(prompt_tokens - self.tokens, 0) - self.growth_tokens)
        self.repeated_share += weight * (
            repeated_tokens / min(self.tokens, prompt_tokens) - self.repeated_share
        )
