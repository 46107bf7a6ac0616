"""Who is asking, and in which class."""

import random
import re
from typing import NamedTuple

from policies.job import ServiceClass
from sidecar.http.messages import HttpError, RequestHead

_MAX_NAME_CHARS = 128
_USABLE_ID = re.compile(r"[\x20-\x7e]{1,200}")


class Identity(NamedTuple):
    tenant: str
    service_class: ServiceClass


def identify(head: RequestHead, peer: str) -> Identity:
    tenant = head.text(b"x-headway-tenant")[:_MAX_NAME_CHARS] or peer
    return Identity(tenant, _requested_class(head) or ServiceClass.STANDARD)


def request_id(head: RequestHead) -> str:
    given = head.text(b"x-request-id")
    return given if _USABLE_ID.fullmatch(given) else f"{random.getrandbits(96):024x}"


def _requested_class(head: RequestHead) -> ServiceClass | None:
    name = head.text(b"x-headway-class").lower()
    try:
        return ServiceClass(name) if name else None
    except ValueError:
        raise HttpError(400, f"X-Headway-Class must be one of {', '.join(ServiceClass)}") from None
