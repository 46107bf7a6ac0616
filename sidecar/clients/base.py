"""What can be known of a client."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from policies.job import ServiceClass
from sidecar.http.messages import RequestHead
from sidecar.protocols import Json, Work


class Person(NamedTuple):
    id: str
    name: str = ""


@dataclass(slots=True)
class Asked:
    """A request, as the table's tests see it. Any field of the body may be missing, or of any type."""

    head: RequestHead
    body: Json
    work: Work
    streams: bool


Test: TypeAlias = Callable[[Asked], bool]
PersonReader: TypeAlias = Callable[[str, RequestHead], Person]


@dataclass(frozen=True, kw_only=True)
class Client:
    name: str
    user_agent: re.Pattern[str]  # how it begins
    has_its_shape: Test = lambda _: True  # for a client whose User-Agent is only a library's
    service_class: ServiceClass = ServiceClass.STANDARD
    earns_its_class: Test = lambda _: True  # if not, the request is like an unknown program's
    is_background: Test = lambda _: False  # nobody waits for this call, so it lowers even a tenant's class
    # The headers in which it names a person, each with its reader. They name the client too.
    person_headers: Mapping[str, PersonReader] = field(default_factory=dict)
    session_headers: tuple[str, ...] = ()
    patience_s: float = math.inf  # for how long it waits in silence
    takes_empty_events: bool = False  # they keep its stream waiting, where a comment might not
    # What `headway doctor` advises if it gives up waiting, or names none of its people.
    advice: Mapping[Literal["gave_up", "unnamed"], str] = field(default_factory=dict)
