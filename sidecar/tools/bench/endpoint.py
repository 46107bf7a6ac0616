"""Where a workload is sent."""

import functools
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

import httpx
import orjson

from sidecar.tools.bench.apis import APIS, UNREADABLE, error_message

_CONNECT_TIMEOUT_S = 30.0
_LISTING_TIMEOUT_S = 30.0
_MESSAGE_CHARS = 200


class EndpointError(Exception):
    """The endpoint cannot serve a workload. The message says why, in one line."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str  # the server's root, with or without /v1
    model: str | None = None  # replaces each body's own
    api: str = "openai"  # a key of `APIS`
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float = 1800.0  # the longest silence, a wait in a queue included

    @property
    def name(self) -> str:
        """The URL without the parts that can hold a secret."""
        return str(httpx.URL(self.url).copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")

    def url_of(self, path: str) -> httpx.URL:
        url = httpx.URL(self.url)
        root = url.path.rstrip("/").removesuffix(APIS[self.api].chat_path).removesuffix("/v1")
        return url.copy_with(path=root + path)

    def client(self) -> httpx.AsyncClient:
        """A new client, which connects directly: a proxy from the environment would be measured too."""
        return httpx.AsyncClient(
            # Compression makes some servers hold tokens back.
            headers={"accept-encoding": "identity", **self.headers},
            timeout=httpx.Timeout(self.timeout_s, connect=min(self.timeout_s, _CONNECT_TIMEOUT_S)),
            verify=_tls_context(),
            trust_env=False,
        )


async def find_model(endpoint: Endpoint) -> str:
    """The first model that the endpoint lists, passing over those named as embedding models."""
    api = APIS[endpoint.api]
    try:
        async with endpoint.client() as client:
            response = await client.get(endpoint.url_of(api.models_path), timeout=_LISTING_TIMEOUT_S)
    except (httpx.HTTPError, OSError) as error:
        raise EndpointError(describe_failure(error)) from error
    if not response.is_success:
        raise EndpointError(f"cannot list its models, so name one: {describe_refusal(response)}")
    try:
        return next(name for name in api.model_names(response.json()) if "embed" not in name.lower())
    except (StopIteration, *UNREADABLE) as error:
        raise EndpointError(f"{api.models_path} lists no chat model, so name one") from error


def describe_failure(error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "timed out"
    # The operating system's reason lies at the bottom of the chain; the layers above say little.
    cause: BaseException = error
    while deeper := cause.exceptions[0] if isinstance(cause, ExceptionGroup) else _behind(cause):
        cause = deeper
    if isinstance(cause, ConnectionError) and cause.errno:
        cause = ConnectionError(os.strerror(cause.errno))
    what = "cannot connect" if isinstance(error, httpx.ConnectError) else "connection lost"
    return one_line(f"{what}: {str(cause) or type(cause).__name__}")


def describe_refusal(response: httpx.Response) -> str:
    try:
        message = error_message(orjson.loads(response.content)["error"])
    except UNREADABLE:
        message = response.text.strip() or response.reason_phrase
    return one_line(f"HTTP {response.status_code}: {message}")


def one_line(text: str) -> str:
    """Someone else's text, cut short and without the control characters that a terminal would obey."""
    printable = "".join(char if char.isprintable() else " " for char in text[:_MESSAGE_CHARS])
    return " ".join(printable.split())


def _behind(error: BaseException) -> BaseException | None:
    return error.__cause__ or error.__context__


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # 20 ms each time, and there is a client for each request
