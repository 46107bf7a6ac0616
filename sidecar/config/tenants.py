"""The settings that say who a caller is, and what they may have."""

import hashlib
import math
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    IPvAnyNetwork,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from policies.job import Quota, ServiceClass
from sidecar.clients.table import CLIENTS
from sidecar.config.fields import HeaderName, Positive, Secret, Section

_HASH_PREFIX = "sha256:"


class KeySettings(Section):
    key: Secret
    """The key itself, `file:PATH`, or `sha256:` and its hash in hex."""
    delegate: bool = False
    """Marks a gateway's key, used for many people. A tenant header or the body's `user` names each one."""

    @model_validator(mode="after")
    def _check_hash(self) -> Self:
        text = self.key.get_secret_value()
        if text.startswith(_HASH_PREFIX) and not re.fullmatch(
            "[0-9a-fA-F]{64}", text.removeprefix(_HASH_PREFIX)
        ):
            raise ValueError(
                "sha256: must be followed by 64 hex digits; `printf %s KEY | sha256sum` gives them"
            )
        if self.digest() == hashlib.sha256().digest():
            raise ValueError("is the hash of an empty key, which would admit everyone; hash the key again")
        return self

    def digest(self) -> bytes:
        text = self.key.get_secret_value()
        if text.startswith(_HASH_PREFIX):
            return bytes.fromhex(text.removeprefix(_HASH_PREFIX))
        return hashlib.sha256(text.encode()).digest()


def _bare_key(value: Any) -> Any:
    if isinstance(value, dict) and "key" not in value:  # what it holds instead may be the key
        raise ValueError("must be the key in quotes, or hold `key:` and `delegate:`")
    return {"key": value} if isinstance(value, str) else value


def _route(text: str) -> str:
    if not (match := re.fullmatch(r"\s*([A-Za-z]+|\*)\s+(/[^\s?]*)\s*", text)):
        raise ValueError("must be a method and a path with no query, such as `GET /slots` or `* /v1/files*`")
    return f"{match[1].upper()} {match[2]}"


class QuotaSettings(Section):
    service_class: ServiceClass = Field(default=ServiceClass.STANDARD, alias="class")
    """The class of the tenant's requests. Without keys, known clients choose theirs unless this is set."""
    weight: Positive = 1.0
    """The tenant's share of backend time, relative to other tenants in the same class."""
    max_running: PositiveInt | None = None
    """How many of the tenant's requests may run at once. The rest wait."""
    max_queue_share: float = Field(default=1.0, gt=0, le=1)
    """The fraction of the queue's requests and bytes that the tenant may hold. Beyond this, it gets 429."""
    requests_per_minute: Positive | None = None
    """The tenant's request rate. A minute's worth may be sent at once. Beyond this, it gets 429."""
    tokens_per_minute: Positive | None = None
    """The rate of prompt and output tokens, charged as forecast and then corrected. Excess gets 429."""

    @property
    def sets_class(self) -> bool:
        return "service_class" in self.model_fields_set

    def quota(self) -> Quota:
        return Quota(
            self.weight,
            self.max_running or math.inf,
            self.max_queue_share,
            self.requests_per_minute or math.inf,
            self.tokens_per_minute or math.inf,
        )


class TenantSettings(QuotaSettings):
    name: str = Field(min_length=1, max_length=128)
    """The name in logs and metrics. Without keys, it is matched to a tenant header or a client's address."""
    keys: list[
        Annotated[KeySettings, BeforeValidator(_bare_key, json_schema_input_type=str | KeySettings)]
    ] = []
    """API keys, each a string or a `key` with `delegate`. Once any tenant has one, all callers need one."""
    admin: bool = False
    """With keys on, only an admin tenant may manage models and reach the engine's controls."""
    allowed_routes: list[Annotated[str, AfterValidator(_route)]] = []
    """Routes allowed besides inference and metadata, such as `GET /slots`. `*` is a wildcard."""
    cache_group: str | None = Field(default=None, min_length=1)
    """Tenants in one group share cached prompts, and so do all the people that their delegate keys name."""


class IdentitySettings(Section):
    tenant_headers: list[HeaderName] = [
        "X-Headway-Tenant",
        "X-Llm-D-Inference-Fairness-Id",
        "X-Gateway-Inference-Fairness-Id",
        *(name for client in CLIENTS for name in client.person_headers),
    ]
    """Headers that name the tenant, without keys or with a delegate key. The first one present is used."""
    session_headers: list[HeaderName] = [
        "X-Headway-Session",
        *(name for client in CLIENTS for name in client.session_headers),
    ]
    """Headers that name the conversation. The first one present follows a run through a compaction."""


class RuleSettings(Section):
    service_class: ServiceClass = Field(alias="class")
    """The class for a request that meets all of the rule's conditions. The first matching rule wins."""
    tenant: str | None = None
    """The tenant's name, or its delegate's. Here and below, `*` is a wildcard."""
    address: IPvAnyNetwork | None = None
    """The client's address, or a network such as `10.0.0.0/8`."""
    model: str | None = None
    """The model that the request names, in any case, with or without `:latest`."""
    path: str | None = None
    """The request's path."""
    header: dict[HeaderName, str] = {}
    """Header names, each with the value that it must have."""
    min_prompt_tokens: NonNegativeInt | None = None
    """The fewest tokens that the prompt may have, by Headway's estimate."""
    max_prompt_tokens: NonNegativeInt | None = None
    """The most tokens that the prompt may have, by Headway's estimate."""
    prompt_prefix: str | None = Field(default=None, min_length=1)
    """Text that the first or the last message must begin with."""
    stream: bool | None = None
    """Whether the client asks for a stream."""
    tools: bool | None = None
    """Whether the request offers the model any tools."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.max_prompt_tokens is not None and (self.min_prompt_tokens or 0) > self.max_prompt_tokens:
            raise ValueError("min_prompt_tokens is above max_prompt_tokens, so it matches nothing; swap them")
        return self

    @property
    def reads_body(self) -> bool:
        sizes = self.min_prompt_tokens, self.max_prompt_tokens
        return any(
            each is not None for each in (self.model, *sizes, self.prompt_prefix, self.stream, self.tools)
        )
