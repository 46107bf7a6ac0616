"""Judges what a client received against the script."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

import orjson

from testbed.soak.asks import Ask


class Saw(StrEnum):
    ANSWER = auto()
    ERROR = auto()  # as a status, a last frame, or a cut in an unstreamed body
    LEFT = auto()  # before the response had ended


class Wrong(Exception):
    """A promise is broken. The message continues "request N ..."."""


@dataclass(slots=True)
class Reply:
    status: int | None = None
    request_id: str | None = None
    body: bytearray = field(default_factory=bytearray)
    ended: bool = False  # in good order, as far as HTTP goes
    left: bool = False


def judge(ask: Ask, reply: Reply) -> Saw:
    """Raises Wrong."""
    if reply.request_id != ask.id and (reply.request_id or reply.ended):
        raise Wrong(f"got the response to {reply.request_id}")
    try:
        return _judge_body(ask, reply)
    except (ValueError, LookupError, TypeError):
        raise Wrong(f"got a malformed body, which ends {bytes(reply.body[-200:])!r}") from None


def _judge_body(ask: Ask, reply: Reply) -> Saw:
    in_frames = ask.streams and reply.status == 200
    if not reply.ended and not reply.left:
        if ask.streams or reply.status is None:
            raise Wrong("lost its connection without a word")
        return Saw.ERROR
    if in_frames:
        *frames, rest = reply.body.split(b"\n" if ask.native else b"\n\n")
        if rest and reply.ended:
            raise Wrong("got half a frame at the end")
        payloads = [frame.removeprefix(b"data: ") for frame in frames if not frame.startswith(b":")]
    else:
        payloads = [reply.body] if reply.ended else []
    is_marked = payloads[-1:] == [b"[DONE]"]
    events = [orjson.loads(each) for each in payloads[: len(payloads) - is_marked]]
    failed = bool(events) and "error" in events[-1]
    whole = reply.ended and not failed
    _check_events(ask, events[: len(events) - failed], whole=whole)
    if whole and (reply.status != 200 or (in_frames and not ask.native and not is_marked)):
        raise Wrong(f"got status {reply.status}, and neither an error nor an end marker")
    return Saw.ANSWER if whole else Saw.ERROR if reply.ended else Saw.LEFT


def _check_events(ask: Ask, events: list[dict[str, Any]], *, whole: bool) -> None:
    if ask.native:
        text = "".join([event["message"]["content"] for event in events])
        reasons = [event["done_reason"] for event in events if event["done"]]
        counts = [event["eval_count"] for event in events if event["done"]]
    else:
        choices = [choice for event in events for choice in event["choices"]]
        text = "".join([each["delta" if ask.streams else "message"].get("content", "") for each in choices])
        reasons = [each["finish_reason"] for each in choices if each["finish_reason"]]
        counts = [event["usage"]["completion_tokens"] for event in events if "usage" in event]
        if len({event["id"] for event in events}) > 1:
            raise Wrong("got frames with different ids")
    tokens = ask.expected_tokens()
    if not (expected := "".join(tokens)).startswith(text):
        raise Wrong(f"got text that is not its own, ending {text[-80:]!r}")
    if not whole:
        return
    if text != expected:
        raise Wrong(f"was cut short without a word, at {len(text)} of {len(expected)} characters")
    if reasons != ["length" if len(tokens) == ask.limit_tokens else "stop"]:
        raise Wrong(f"got the finish reasons {reasons}")
    if counts not in ([], [len(tokens)]):  # a backend may die just before it states its usage
        raise Wrong(f"was told of {counts} tokens, and got {len(tokens)}")
