"""Which API a request speaks, whether it queues, and whether an ordinary tenant may send it."""

import itertools
import posixpath
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from sidecar.protocols.base import Codec
from sidecar.protocols.registry import CODECS
from sidecar.protocols.unknown import Unknown

STEERING_PATH = "/v1/chat/completions/control"


class Purpose(Enum):
    WORK = auto()  # queues
    METADATA = auto()
    MANAGEMENT = auto()  # changes the backend's models or state


class Route(NamedTuple):
    codec: Codec
    purpose: Purpose
    for_tenants: bool = False  # known to reach neither another tenant nor the engine's controls
    takes_json: bool = False


# What every tenant may use, besides the routes that the codecs declare.

_READS = """
    / /health /v1/health /ping /ready /readyz /version /props /models /v1/models /v1/audio/voices
    /api/version /api/status /api/tags /api/ps /api/experimental/model-recommendations
"""
_ALSO_BY_PUT = frozenset({"/generate", "/encode", "/classify", "/v1/rerank"})  # as SGLang allows
_ONE_MODEL = re.compile(r"/v1/models/.+")
_ONE_RESPONSE = re.compile(
    r"(?:GET|HEAD|DELETE) /v1/responses/[^/]+(?:/input_items)?|POST /v1/responses/[^/]+/cancel"
)

# Of the rest, every POST queues unless it is listed here.

_OTHER_CHEAP_POSTS = frozenset(
    {"/api/me", "/api/experimental/web_search", "/api/experimental/web_fetch", "/v1/streams/lookup"}
)
_MANAGEMENT_POSTS = frozenset(
    {
        *("/api/create", "/api/pull", "/api/push", "/api/copy", "/api/signout", "/api/models/unload"),
        *("/props", "/lora-adapters", "/models", "/models/load", "/models/unload", "/tools", "/cors-proxy"),
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/load_lora_adapter", "/unload_lora_adapter"),
    }
)
_MANAGEMENT_PREFIXES = ("/api/blobs/", "/api/models/unload/", "/slots/")
# vLLM's and SGLang's controls, by how they begin. SGLang obeys a GET for many of them.
_ENGINE_CONTROLS = tuple(
    f"/{name}"
    for names in (
        "sleep wake_up pause resume continue_generation release_ checkpoint/ slow_down freeze_gc",
        "abort_request inference/v1/abort_request collective_rpc scale_elastic_ep is_scaling pd_role",
        "fault_tolerance/ v1/fault_tolerance/ open_session close_session",
        "reset_ flush_cache clear_hicache hicache/ add_external_corpus remove_external_corpus",
        "update_weight init_weight destroy_weight send_weight get_weights weights_checker weight_checker",
        "begin_weight end_weight start_weight finish_weight start_draft_weight shutdown_weight plugin_weight",
        "start_profile stop_profile start_expert stop_expert dump_expert dumper/",
        "set_internal_state set_trace_level configure_logging load_lora_adapter_ adapters",
    )
    for name in names.split()
)
_STILL_ENCODED = re.compile(r"%u?[0-9a-fA-F]{2}|[\\;]")
_UNKNOWN = Unknown()
_BY_PREFIX = [(each.other_paths, each()) for each in CODECS if each.other_paths]


def _codec_by_prefix(path: str) -> Codec:
    return next((codec for prefix, codec in _BY_PREFIX if prefix.match(path)), _UNKNOWN)


def _tenant_routes() -> Iterator[tuple[tuple[bytes, str], Route]]:
    for path, method in itertools.product(_READS.split(), (b"GET", b"HEAD", b"OPTIONS")):
        yield (method, path), Route(_codec_by_prefix(path), Purpose.METADATA, for_tenants=True)
    for kind in reversed(CODECS):  # so that of two with one path, the first has it
        for paths, route in (
            (kind.generating_paths, Route(kind(), Purpose.WORK, for_tenants=True, takes_json=True)),
            (
                kind.pooling_paths,
                Route(kind(generates=False), Purpose.WORK, for_tenants=True, takes_json=True),
            ),
            (kind.form_paths, Route(kind(), Purpose.WORK, for_tenants=True)),
            (kind.cheap_paths, Route(kind(), Purpose.METADATA, for_tenants=True, takes_json=True)),
        ):
            for path in paths.split():
                yield (b"POST", path), route
                if route.purpose is Purpose.WORK and route.takes_json:
                    yield (b"OPTIONS", path), Route(route.codec, Purpose.METADATA, for_tenants=True)
                if path in _ALSO_BY_PUT:
                    yield (b"PUT", path), route


_TENANT_ROUTES = dict(_tenant_routes())


def codec_of(path: str) -> Codec:
    return route.codec if (route := _TENANT_ROUTES.get((b"POST", path))) else _codec_by_prefix(path)


def route_of(method: bytes, path: str) -> Route:
    if route := _TENANT_ROUTES.get((method, path)):
        return route
    about_a_model = method in (b"GET", b"HEAD") and _ONE_MODEL.fullmatch(path)
    if is_plain(path) and (about_a_model or _ONE_RESPONSE.fullmatch(f"{method.decode()} {path}")):
        return Route(codec_of(path), Purpose.METADATA, for_tenants=True)
    # A server in between may tidy the path, so `/api/x/../pull/` must not pass for an unknown route.
    return Route(codec_of(path), _purpose(method, _tidied(path)))


def is_plain(path: str) -> bool:
    """No server on the way could tidy or decode this path into another."""
    return path == _tidied(path) and not _STILL_ENCODED.search(path)


def _tidied(path: str) -> str:
    return posixpath.normpath(f"/{path.lstrip('/')}")


def _purpose(method: bytes, path: str) -> Purpose:
    if route := _TENANT_ROUTES.get((method, path)):
        return route.purpose
    if path.startswith(_ENGINE_CONTROLS):
        return Purpose.MANAGEMENT
    if method in (b"GET", b"HEAD", b"OPTIONS"):
        return Purpose.METADATA
    if method != b"POST" or path in _MANAGEMENT_POSTS or path.startswith(_MANAGEMENT_PREFIXES):
        return Purpose.MANAGEMENT
    return Purpose.METADATA if path in _OTHER_CHEAP_POSTS else Purpose.WORK
