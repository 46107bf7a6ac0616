"""The payload of `GET /api/v1/traffic`."""

from typing import Literal, TypeAlias

from policies.job import ServiceClass
from sidecar.admin.views import PausableView, View

LoadCause: TypeAlias = Literal["cold", "options", "other_model", "idle"]


class GaveUp(View):
    """Requests whose client left before the first token, having mostly waited in the queue."""

    requests: int
    median_ms: int
    """For how long the latest 50 had waited."""
    max_ms: int


class ClientView(View):
    name: str
    """A known client's, or a User-Agent's first word, which may be empty. The rest are `(other)`."""
    usual_class: ServiceClass | None
    """What it gets with no keys or rules; null if it is not a known client."""
    requests: int
    backend_s: float
    classes: dict[ServiceClass, int]
    unclassed: int
    """An unknown program's requests that were `standard`, although no rule or tenant said so."""
    unnamed: int
    """Requests for which a client that can name its people named nobody."""
    held_by_keys: dict[str, int]
    """Requests that came with the key of a tenant whose class is below `usual_class`, by that tenant."""
    gave_up: GaveUp | None


class RuleView(View):
    service_class: ServiceClass
    conditions: list[str]
    """Their names alone, since a value may be a secret."""
    matches: int


class LoadView(View):
    model: str
    cause: LoadCause
    """`cold`: not yet used on that backend. `options`: last used with others. `other_model`: another was
    loaded within five minutes of its last use. `idle`: none of these, so the backend had unloaded it."""
    loads: int
    options: dict[str, tuple[float | None, float | None]]
    """Each that has differed, with its latest change, from and to. Null means that it was not given."""
    max_context_tokens: int | None
    """The largest `num_ctx` on either side of those changes."""
    other_model: str | None
    """The latest that took its memory."""


class CacheView(View):
    backend: str
    saving_share: float
    """Of a prefill, what keeping a prompt cached saves."""
    kept_share: float
    """Of the tokens that should have been cached, those that were."""


class TrafficView(View):
    """This replica's requests that joined the queue and have ended, since the start."""

    requests: int
    clients: list[ClientView]
    """By backend time. Every known client is counted apart, and so are the first 64 others."""
    rules: list[RuleView]
    """In their order. A reload that changes them begins their counts again."""
    requests_under_rules: int
    """Since the rules were loaded."""
    loads: list[LoadView]
    """The model loads that requests caused, by model and cause; the latest 64 such pairs."""
    caches: list[CacheView]
    """Of the backends whose cache hits have been checked."""
    pausable: PausableView
