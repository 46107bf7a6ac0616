"""A line now and then on what the proxy did with the sample traffic."""

import math
import time
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from policies.job import Outcome, SplitReason
from sidecar.record import Record
from sidecar.text import printable

_QUIET_S = 8.0  # between two lines of one kind
_QUOTED_CHARS = 60
_STYLES = {"overtook": "green", "paused": "yellow", "split": "cyan", "refused": "red", "failed": "red"}


@dataclass(slots=True)
class _Sent:
    question: str
    begun: bool = False


class Narrator:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._start_s = time.monotonic()
        self._open: dict[str, _Sent] = {}  # by request id, in the order sent
        self._said_s: dict[str, float] = {}

    def say(self, kind: str, text: str) -> None:
        now_s = time.monotonic()
        if now_s - self._said_s.get(kind, -math.inf) >= _QUIET_S:
            self._said_s[kind] = now_s
            clock = f"{now_s - self._start_s:5.0f} s  "
            self._console.print(Text.assemble((clock, "dim"), (printable(text), _STYLES.get(kind, ""))))

    def sent(self, request_id: str, prompt: str) -> None:
        self._open[request_id] = _Sent(prompt.splitlines()[-1][:_QUOTED_CHARS])

    def begun(self, request_id: str) -> None:
        if sent := self._open.get(request_id):
            sent.begun = True

    def settled(self, record: Record) -> None:
        if record.id not in self._open:  # the user's own
            return
        earlier = list(self._open.values())[: list(self._open).index(record.id)]
        overtaken = sum(not each.begun for each in earlier)
        question = self._open.pop(record.id).question
        if record.outcome is Outcome.RATE_LIMITED:
            self.say("refused", f"{record.id} was refused: its tenant is over its rate limit")
        elif record.outcome in (Outcome.BACKEND_ERROR, Outcome.BACKEND_FAILED):
            self.say("failed", f"{record.id} failed: {record.error or record.outcome}")
        if record.outcome is not Outcome.COMPLETED:
            return
        if overtaken:
            self.say(
                "overtook", f"{record.id} overtook {overtaken} and took {record.total_s:.1f} s: {question}"
            )
        if record.pauses:
            self.say(
                "paused", f"{record.id} paused for {record.paused_s:.1f} s to let others by, and finished"
            )
        if record.prefill_backend and record.split is not SplitReason.PREFILL_FAILED:
            self.say(
                "split",
                f"{record.id} had its {record.prompt_tokens:,} tokens read by {record.prefill_backend}, "
                f"and was answered by {record.backend}",
            )
