"""What a request says, whichever API carried it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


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
