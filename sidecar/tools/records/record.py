"""One request or one row of a trace, whatever form its file had."""

import math
import reprlib
import unicodedata
from typing import Any, NamedTuple

from predictor import Prompt
from sidecar.errors import BadInput
from sidecar.protocols import read_prompt
from sidecar.protocols.reading import ALL_LIMIT_FIELDS, section
from sidecar.text import printable

_MOST_TOKENS = 10_000_000


class Record(NamedTuple):
    body: dict[str, Any]
    file: str
    line: int  # where it begins
    item: int | None = None  # its place in an array, which may be all on one line

    def error(self, cause: str) -> BadInput:
        item = f", item {self.item}" if self.item else ""
        return BadInput(printable(f"{self.file}, line {self.line}{item}: {cause}"))

    def wrong(self, field: str, expected: str) -> BadInput:
        if field not in self.body:
            return self.error(f'"{field}" is missing')
        return self.error(f'"{field}" must be {expected}, not {_shown(self.body[field])}')

    def amount(self, field: str) -> float:
        """A field that must be a number, zero or more."""
        value = self.body.get(field)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.wrong(field, "a number, zero or more")
        return float(value)

    def optional_amount(self, field: str) -> float | None:
        return None if self.body.get(field) is None else self.amount(field)

    def tokens(self, field: str) -> float:
        if (tokens := self.amount(field)) > _MOST_TOKENS:
            raise self.error(f'"{field}" is over {_MOST_TOKENS:,}')
        return tokens

    def label(self, field: str) -> str:
        """A name, such as a tenant's, or "". macOS may store an accent apart from its letter."""
        value = self.body.get(field)
        return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()

    def prompt(self) -> Prompt:
        """The record as a request body of any API."""
        prompt = read_prompt(self.body)
        if not prompt.turns and not isinstance(self.body.get("prompt"), str):
            raise self.error('expected "messages" (a list of turns) or "prompt" (text)')
        for field in ALL_LIMIT_FIELDS:
            limit = (section(self.body, "options") if field == "num_predict" else self.body).get(field)
            if isinstance(limit, str):  # it would pass for no limit
                raise self.error(f'"{field}" must be a number, not {_shown(limit)}')
        return prompt


def _shown(value: object) -> str:
    return "the text " * isinstance(value, str) + reprlib.repr(value)
