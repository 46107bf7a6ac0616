"""A request's class and deadline: from the operator's rules, its headers, its tenant, or else its client."""

import ipaddress
import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from policies.job import ServiceClass
from sidecar.clients.base import Asked
from sidecar.clients.recognition import Program
from sidecar.config.tenants import RuleSettings
from sidecar.http.exchange import Exchange
from sidecar.http.messages import HttpError, RequestHead
from sidecar.proxy.authentication import Caller, lower_of

_OBJECTIVE_HEADERS = (b"x-llm-d-inference-objective", b"x-gateway-inference-objective")
_CLASS_HEADERS = frozenset({b"x-headway-class", *_OBJECTIVE_HEADERS})
_CLASSES = {each.value: each for each in ServiceClass}
_LEADING_SPACE_CHARS = 64
_MAX_ALLOWED_S = 365 * 86_400.0


class Classified(NamedTuple):
    service_class: ServiceClass
    rule: int | None = None  # the index of the one that matched


class Classifier:
    def __init__(self, rules: Sequence[RuleSettings], *, keyed: bool) -> None:
        self._rules = rules
        self._keyed = keyed

    def classify(
        self, exchange: Exchange, caller: Caller, program: Program | None, asked: Asked | None
    ) -> Classified | None:
        """None if that depends on a body that has not been read yet."""
        requested, assigned = _requested_class(exchange.head), caller.service_class
        for index, rule in enumerate(self._rules):
            if not _matches_head(rule, exchange, caller):
                continue
            if asked is None and rule.reads_body:
                return None
            if asked is None or _matches_body(rule, asked):
                # A caller chooses its headers, its prompt and a delegate's `user`: none may beat its key.
                may_raise = not self._keyed or (
                    rule.tenant is not None and _fits(caller.delegate or caller.tenant, rule.tenant)
                )
                assigned = rule.service_class if may_raise else lower_of(rule.service_class, assigned)
                return Classified(lower_of(assigned, requested or assigned), index)
        if requested:
            return Classified(lower_of(assigned, requested) if self._keyed else requested)
        is_set = self._keyed or caller.has_own_class
        if (
            is_set and lower_of(assigned, ServiceClass.STANDARD) is assigned
        ):  # even a background call keeps it
            return Classified(assigned)
        if program is None:
            return None
        return Classified(assigned if is_set and not program.is_background else program.service_class)


def allowed_s(head: RequestHead) -> float | None:
    """How long the caller gives the whole request."""
    text = head.text(b"x-headway-deadline-ms")
    if not text:
        return None
    try:
        milliseconds = float(text)
    except ValueError:
        milliseconds = math.nan
    if not 0 < milliseconds < math.inf:
        raise HttpError(400, "X-Headway-Deadline-Ms must be a number of milliseconds from now, above zero")
    return min(milliseconds / 1000, _MAX_ALLOWED_S)


def _requested_class(head: RequestHead) -> ServiceClass | None:
    if _CLASS_HEADERS.isdisjoint(head.fields):
        return None
    if name := head.text(b"x-headway-class").lower():
        if name not in _CLASSES:
            raise HttpError(400, f"X-Headway-Class must be one of {', '.join(ServiceClass)}")
        return _CLASSES[name]
    # An objective can have any name; a rule can map the ones that are not classes.
    return _CLASSES.get(next((head.text(each) for each in _OBJECTIVE_HEADERS if each in head.fields), ""))


def _matches_head(rule: RuleSettings, exchange: Exchange, caller: Caller) -> bool:
    head = exchange.head
    return (
        (
            rule.tenant is None
            or _fits(caller.tenant, rule.tenant)
            or _fits(caller.delegate or caller.local_address or caller.tenant, rule.tenant)
        )
        and (rule.path is None or _fits(head.path, rule.path))
        and (
            rule.address is None
            or (bool(exchange.peer) and ipaddress.ip_address(exchange.peer) in rule.address)
        )
        and all(
            (key := name.lower().encode()) in head.fields and _fits(head.text(key), pattern)
            for name, pattern in rule.header.items()
        )
    )


def _matches_body(rule: RuleSettings, asked: Asked) -> bool:
    work = asked.work
    prefix, turns, model = rule.prompt_prefix, work.prompt.turns, work.prompt.model
    return (
        (rule.model is None or _is_model(model, rule.model))
        and rule.stream in (None, asked.streams)
        and rule.tools in (None, work.prompt.tool_count > 0)
        and (rule.min_prompt_tokens is None or work.prompt_tokens >= rule.min_prompt_tokens)
        and (rule.max_prompt_tokens is None or work.prompt_tokens <= rule.max_prompt_tokens)
        and (prefix is None or any(_begins_with(turn.text, prefix) for turn in (*turns[:1], *turns[-1:])))
    )


def _fits(text: str, pattern: str) -> bool:
    """Only `*` is special."""
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def _is_model(name: str, pattern: str) -> bool:
    """Ollama ignores case, and takes a name with no tag for `:latest`."""
    name = name.lower().removesuffix(":latest")
    spellings = (name,) if ":" in name else (name, f"{name}:latest")
    return any(_fits(each, pattern.lower()) for each in spellings)


def _begins_with(text: str, prefix: str) -> bool:
    return text[: len(prefix) + _LEADING_SPACE_CHARS].lstrip().startswith(prefix.lstrip())
