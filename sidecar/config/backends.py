"""The settings that say where the backends are, and when a request may move between them."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    WithJsonSchema,
    model_validator,
)

from policies.endpoints.capacity import Role
from sidecar.config.fields import (
    FilePath,
    Secret,
    Section,
    Slots,
)
from sidecar.engines.registry import kinds
from sidecar.http.origin import Origin

_DNS_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def _backend_url(value: str) -> str:
    # Clients' base URLs end in /v1, and their requests bring it along.
    return Origin.parse(value).url.removesuffix("/v1")


def _kind(value: str) -> str:
    if value not in kinds():
        *others, last = map(repr, kinds())
        raise ValueError(f"must be {', '.join(others)} or {last}")
    return value


def _service(value: str) -> str:
    if not re.fullmatch(f"({_DNS_LABEL}/)?{_DNS_LABEL}", value):
        raise ValueError("must be NAME or NAMESPACE/NAME, in lower-case letters, digits and hyphens")
    return value


class BackendSettings(Section):
    url: Annotated[str, AfterValidator(_backend_url)]
    """Where the server is, over HTTP or HTTPS. A trailing `/v1` is dropped."""
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")
    """Shown in headers, logs and metrics. By default `backend-1`, `backend-2` and so on."""
    kind: Annotated[str, AfterValidator(_kind), WithJsonSchema({"enum": kinds(), "type": "string"})] = "auto"
    """The engine. `auto` asks the server."""
    role: Role = Role.BOTH
    """`prefill` reads prompts for the others, which take over its KV cache. For vLLM with NIXL."""
    gpus: list[NonNegativeInt] | None = None
    """Which of this machine's GPUs it runs on, by NVML's index. By default all, for a backend on loopback."""
    slots: Slots = "auto"
    """Requests that it is given at once; on Ollama, for each model. `auto` finds out."""
    resolve: bool = False
    """Each address that the URL's host name resolves to is a backend. The name is looked up every 5 s."""
    service: Annotated[str, AfterValidator(_service)] | None = None
    """A Kubernetes Service, as `NAME` or `NAMESPACE/NAME`. Each ready pod is a backend, on the URL's port."""
    priority: Literal["none", "lower-first", "higher-first"] = "none"
    """Pass our order on as the engine's own `priority`. vLLM takes lower first, and SGLang higher."""
    api_key: Secret | None = None
    """Sent to it as a bearer token, in place of the client's key. May be `file:PATH`."""
    ca_file: FilePath | None = None
    """Certificates to trust for HTTPS, in place of the system's."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.service and self.resolve:
            raise ValueError("service and resolve are both set; choose one")
        return self


class RetrySettings(Section):
    max_retries: NonNegativeInt = 2
    """How often one request may move to another backend after a failure."""
    budget: float = Field(default=0.2, ge=0, le=1)
    """Retries of requests that reached a backend, as a share of recent requests."""
