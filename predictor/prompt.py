"""What a request says, whichever API carried it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

RECENT_TURNS = 24  # a forecast reads no others, but for the first two


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool
    text: str


@dataclass(slots=True)
class Prompt:
    """The input of a forecast. A bare completion prompt is one user turn."""

    turns: Sequence[Turn] = ()
    model: str = ""
    token_limit: int | None = None
    tool_count: int = 0
    json_output: bool = False  # a JSON mode, schema or grammar constrains the answer
    thinking: bool | None = None  # None when the request leaves it to the model
    stop: tuple[str, ...] = ()
    effort: str | None = None  # for thinking, as the request words it: "low", "high" and so on
    thinking_budget: int | None = None  # in tokens
    forced_tool: bool = False  # the answer must be a tool call
    calls: Sequence[str] = ()  # the last tool that each turn calls, or ""; it may leave out the early turns
    tool_failed: bool = False  # the request marks its last result as an error
