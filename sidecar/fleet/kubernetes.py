"""Lists and watches one Service's EndpointSlices, as the pod's own service account."""

import contextlib
import os
import ssl
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path

import httpx
import orjson

from sidecar.http.client import describe_failure
from sidecar.http.origin import join_address
from sidecar.protocols import Json

ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_S = 5.0
_WATCH_S = 30  # the server ends each watch after this long, so a longer silence is a dead connection


class ApiError(Exception):
    """Names no address, since clients may read it."""

    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status = status


async def list_slices(service: str) -> Json:
    async with _asking(service, {}, _TIMEOUT_S) as response:
        listing: Json = orjson.loads(await response.aread())
        return listing


@contextlib.asynccontextmanager
async def watch_slices(service: str, version: str) -> AsyncIterator[AsyncIterator[Json]]:
    """The events after `version`. Raises ApiError, with status 410 if that version is too old."""
    query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "true"}
    async with _asking(service, query | {"timeoutSeconds": str(_WATCH_S)}, _WATCH_S + _TIMEOUT_S) as response:
        yield _events(response)


async def _events(response: httpx.Response) -> AsyncIterator[Json]:
    rest = b""
    async for piece in response.aiter_bytes():  # aiter_lines also splits at characters that JSON may hold
        *lines, rest = (rest + piece).split(b"\n")
        for event in map(orjson.loads, filter(None, lines)):
            if event["type"] == "ERROR":
                status = int(event["object"].get("code", HTTPStatus.INTERNAL_SERVER_ERROR))
                raise ApiError(f"the Kubernetes API ended the watch with status {status}", status)
            yield event


@contextlib.asynccontextmanager
async def _asking(service: str, query: dict[str, str], read_s: float) -> AsyncIterator[httpx.Response]:
    namespace, _, name = service.rpartition("/")
    base_url = _base_url()
    try:  # afresh each time, since the kubelet replaces the token before it expires
        token = (ACCOUNT_DIRECTORY / "token").read_text().strip()
        namespace = namespace or (ACCOUNT_DIRECTORY / "namespace").read_text().strip()
        tls = ssl.create_default_context(cafile=ACCOUNT_DIRECTORY / "ca.crt")
    except OSError as error:
        problem = f"cannot read the pod's service account ({describe_failure(error)})"
        raise ApiError(f"{problem}; set automountServiceAccountToken to true") from None
    try:
        async with (
            httpx.AsyncClient(base_url=base_url, verify=tls, trust_env=False) as http,
            http.stream(
                "GET",
                f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices",
                params=query | {"labelSelector": f"kubernetes.io/service-name={name}"},
                headers={"Authorization": f"Bearer {token}", "User-Agent": "headway"},
                timeout=httpx.Timeout(_TIMEOUT_S, read=read_s),
            ) as response,
        ):
            if (status := response.status_code) != HTTPStatus.OK:
                raise ApiError(_refusal(status, namespace), status)
            yield response
    except httpx.TimeoutException:
        raise ApiError("the Kubernetes API did not answer in time") from None
    except httpx.HTTPError as error:
        raise ApiError(f"the Kubernetes API is unreachable ({describe_failure(error)})") from None


def _base_url() -> str:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "")
    if not host or not port.isdecimal():
        raise ApiError("service works only in a Kubernetes pod, where KUBERNETES_SERVICE_HOST is set")
    return f"https://{join_address(host, int(port))}"


def _refusal(status: int, namespace: str) -> str:
    if status == HTTPStatus.FORBIDDEN:
        return (
            "RBAC refuses the pod's service account; bind it to a Role that may list and watch "
            f"endpointslices.discovery.k8s.io in the namespace {namespace}"
        )
    if status == HTTPStatus.UNAUTHORIZED:
        return "the Kubernetes API does not accept the service account's token"
    return f"the Kubernetes API answered {status}"
