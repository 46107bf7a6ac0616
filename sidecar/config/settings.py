"""Every setting, declared once: type, default, bounds and help."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

import platformdirs
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, model_validator

from policies.job import ServiceClass
from policies.rules import ClassRules, Rules
from sidecar.http.origin import Origin, is_loopback, split_address

DEFAULT_BACKEND_URL = "http://127.0.0.1:11434"


def _address(value: str) -> str:
    split_address(value)
    return value


def _backend_url(value: str) -> str:
    # Clients' base URLs end in /v1, and their requests bring it along.
    return Origin.parse(value).url.removesuffix("/v1")


Address = Annotated[str, AfterValidator(_address)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Slots = PositiveInt | Literal["auto"]
Kind = Literal["auto", "ollama", "llama.cpp", "vllm", "sglang", "openai"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class BackendSettings(Section):
    url: Annotated[str, AfterValidator(_backend_url)]
    """Where the server is, over HTTP or HTTPS. A trailing `/v1` is dropped."""
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")
    """Shown in headers, logs and metrics. By default `backend-1`, `backend-2` and so on."""
    kind: Kind = "auto"
    """The engine. `auto` asks the server."""
    slots: Slots = "auto"
    """Requests that it is given at once; on Ollama, for each model. `auto` finds out."""
    ca_file: Path | None = None
    """Certificates to trust for HTTPS, in place of the system's."""


class QueueSettings(Section):
    max_requests: PositiveInt = 10_000
    """Requests that may wait. Past this, 429."""
    max_bytes: PositiveInt = 2**30
    """Bytes of request bodies held at once. Past this, 429."""
    stretch: float = Field(default=10.0, ge=0, allow_inf_nan=False)
    """A request is overtaken only by those that arrive within this many times its own size."""


class ClassSettings(Section):
    max_wait_s: Seconds | None = 600.0
    """The longest wait in the queue, ending in 503. `null` is no limit."""


class BatchSettings(ClassSettings):
    max_wait_s: Seconds | None = None
    """The longest wait in the queue, ending in 503. `null` is no limit."""


class ClassesSettings(Section):
    interactive: ClassSettings = ClassSettings()
    standard: ClassSettings = ClassSettings()
    batch: BatchSettings = BatchSettings()

    def of(self, service_class: ServiceClass) -> ClassSettings:
        settings: ClassSettings = getattr(self, service_class.value)
        return settings


class LimitSettings(Section):
    max_body_bytes: PositiveInt = 64 * 2**20
    """The body of a request that queues, after decompression. Past this, 413."""
    max_header_bytes: int = Field(default=2**16, ge=1024)
    """A request's target and headers. Past this, 431."""


class TimeoutSettings(Section):
    connect_s: Seconds = 10.0
    """Connecting to a backend, TLS included. Ends in 502."""
    response_s: Seconds = 3600.0
    """Until a backend's response headers: model load, prefill, all of an unstreamed answer. Ends in 504."""
    stall_s: Seconds = 900.0
    """A backend's silence once its response has begun. Ends in an error in the stream."""
    client_read_s: Seconds = 60.0
    """For a request's headers, and between pieces of its body. Ends in 408."""
    client_write_s: Seconds = 300.0
    """A client that reads nothing for this long is dropped, and its slot freed."""
    keep_alive_s: Seconds = 650.0
    """An idle client connection. Longer than load balancers keep theirs, so that they close first."""
    drain_s: Seconds = 600.0
    """After SIGTERM, for running and waiting requests to finish."""


class Settings(Section):
    version: Literal[1] = 1
    """The format of this file."""
    listen: Address = "127.0.0.1:11435"
    """Where clients connect."""
    admin_listen: Address = "127.0.0.1:11436"
    """Where probes, metrics and the admin API are served."""
    admin_token: str | None = Field(default=None, min_length=1, repr=False)
    """A bearer token for the admin API. Off loopback the API is closed without one."""
    allowed_hosts: list[str] = []
    """More names for the `Host` guard to admit; `*` is a wildcard."""
    backends: list[BackendSettings] = Field(default=[BackendSettings(url=DEFAULT_BACKEND_URL)], min_length=1)
    """The servers behind the proxy."""
    slots: Slots = "auto"
    """Overrides every backend's `slots`."""
    policy: str = "fair"
    """A built-in policy, or `module:Class`."""
    model: Path | None = None
    """A predictor bundle to use in place of the one that ships."""
    predictor: str | None = None
    """A predictor of your own, as `module:Class`."""
    learning: bool = True
    """Learn from traffic. `off` serves with what has been learned, and changes none of it."""
    state_dir: Path | None = None
    """Where what is learned is kept. By default the user's state directory, as in ~/.local/state/headway."""
    keep_observations: bool = False
    """Keep the requests that retraining reads on disk too. Their hashed n-grams reveal prompts' words."""
    queue: QueueSettings = QueueSettings()
    classes: ClassesSettings = ClassesSettings()
    limits: LimitSettings = LimitSettings()
    timeouts: TimeoutSettings = TimeoutSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.named_backends()) < len(self.backends):
            raise ValueError("two backends have the same name")
        if self.model and self.predictor:
            raise ValueError("model and predictor are both set; choose one")
        return self

    def named_backends(self) -> dict[str, BackendSettings]:
        override = {} if self.slots == "auto" else {"slots": self.slots}
        return {
            backend.name or f"backend-{number}": backend.model_copy(update=override)
            for number, backend in enumerate(self.backends, 1)
        }

    def state_directory(self) -> Path:
        try:
            return (self.state_dir or platformdirs.user_state_path("headway", appauthor=False)).expanduser()
        except RuntimeError:  # a user with no home, as in many containers
            return self.state_dir or Path("/var/lib/headway")

    def guards_hosts(self, address: str) -> bool:
        """As Ollama does, a port that is open to the network answers to any name, unless names are listed."""
        return bool(self.allowed_hosts) or is_loopback(split_address(address)[0])

    def scheduler_rules(self) -> Rules:
        classes = {each: ClassRules(self.classes.of(each).max_wait_s or math.inf) for each in ServiceClass}
        return Rules(self.queue.stretch, self.queue.max_requests, classes)
