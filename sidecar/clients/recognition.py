"""Finds a request's client in the table, and what follows from that."""

import contextlib
import functools
import math
import re
from dataclasses import dataclass

from policies.job import ServiceClass
from sidecar.clients.base import Asked, Client, Person
from sidecar.clients.table import CLIENTS
from sidecar.http.messages import RequestHead

_PRODUCT = re.compile(r"[\w.-]{1,32}", re.ASCII)
_MAX_USER_AGENT_BYTES = 128
_PERSON_HEADERS = {
    name.lower().encode(): (client, read)
    for client in CLIENTS
    for name, read in client.person_headers.items()
}
# OpenAI's and Anthropic's libraries state their timeouts. A very short one would only jump the queue.
_TIMEOUT_HEADERS, _MIN_STATED_PATIENCE_S = (b"x-stainless-read-timeout", b"x-stainless-timeout"), 30.0


@dataclass(frozen=True, slots=True)
class Program:
    """What sent a request."""

    name: str  # a known client's, or else the first word of its User-Agent, which may be empty
    client: Client | None = None
    is_background: bool = False
    service_class: ServiceClass = ServiceClass.STANDARD


def recognise(asked: Asked) -> Program:
    fields = asked.head.fields
    unknown, candidates = _by_user_agent(fields.get(b"user-agent", b"")[:_MAX_USER_AGENT_BYTES])
    named = next((client for name, (client, _) in _PERSON_HEADERS.items() if name in fields), None)
    client = named or next((each for each in candidates if each.has_its_shape(asked)), None)
    if client is None:
        return unknown
    if (is_background := client.is_background(asked)) or not client.earns_its_class(asked):
        return Program(client.name, client, is_background)
    return Program(client.name, client, service_class=client.service_class)


def unknown_program(head: RequestHead) -> Program | None:
    """None if it may be a known client, which takes the body to tell."""
    unknown, candidates = _by_user_agent(head.fields.get(b"user-agent", b"")[:_MAX_USER_AGENT_BYTES])
    return None if candidates or not _PERSON_HEADERS.keys().isdisjoint(head.fields) else unknown


def person_in(head: RequestHead, header: bytes) -> Person:
    known = _PERSON_HEADERS.get(header)
    return known[1](head.text(header), head) if known else Person(head.text(header))


def patience_s(program: Program, head: RequestHead) -> float:
    """For how long it waits in silence."""
    known_s = program.client.patience_s if program.client else math.inf
    for name in _TIMEOUT_HEADERS:
        if name in head.fields:
            with contextlib.suppress(ValueError):
                if (stated_s := float(head.fields[name])) >= _MIN_STATED_PATIENCE_S:
                    return min(stated_s, known_s)
    return known_s


@functools.lru_cache(maxsize=256)
def _by_user_agent(user_agent: bytes) -> tuple[Program, tuple[Client, ...]]:
    text = user_agent.decode(errors="replace")
    product = _PRODUCT.match(text)
    unknown = Program(product[0].lower() if product else "")
    return unknown, tuple(each for each in CLIENTS if each.user_agent.match(text))
