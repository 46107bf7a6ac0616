"""Which dialect a request speaks, whether it queues, and whether an ordinary tenant may send it."""

import posixpath
import re
from enum import Enum, auto
from typing import NamedTuple

from sidecar.protocols.anthropic import Anthropic
from sidecar.protocols.base import Codec
from sidecar.protocols.llamacpp import LlamaCpp
from sidecar.protocols.ollama import Ollama
from sidecar.protocols.openai import OpenAI, Unknown
from sidecar.protocols.responses import Responses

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


_OLLAMA, _ANTHROPIC, _UNKNOWN = Ollama(), Anthropic(), Unknown()

# What every tenant may use.

_INFERENCE: dict[Codec, str] = {
    OpenAI(): "/v1/chat/completions /chat/completions /v/chat/completions /v1/completions /v/completions",
    OpenAI(generates=False): """
        /v1/embeddings /v/embeddings /v1/rerank /v/rerank /v1/reranking /v/reranking /v1/score /score
        /v2/embed /v2/rerank /v1/classify /classify /pooling /encode
    """,
    Responses(): "/v1/responses /responses /v/responses",
    _ANTHROPIC: "/v1/messages /v/messages",
    _OLLAMA: "/api/chat /api/generate",
    Ollama(generates=False): "/api/embed /api/embeddings",
    LlamaCpp(): "/completion /completions /infill",
    LlamaCpp(generates=False): "/embedding /embeddings /rerank /reranking",
    _UNKNOWN: """
        /generate /inference/v1/generate /invocations /generative_scoring /v1/decisions /v1/systemone
        /v1/chat/completions/batch /cohere/v2/chat /v1/responses/compact /v1/moderations
        /v1/images/generations /sdapi/v1/txt2img /sdapi/v1/img2img
    """,
}
_INFERENCE_BY_FORM = """
    /v1/audio/transcriptions /audio/transcriptions /v1/audio/translations /v1/audio/speech /audio/speech /tts
    /v1/images/edits
"""
_CHEAP_POSTS = f"""
    /api/show /tokenize /detokenize /v1/tokenize /v1/detokenize /apply-template
    /v1/messages/count_tokens /v/messages/count_tokens /v1/responses/input_tokens /responses/input_tokens
    /v1/chat/completions/input_tokens /chat/completions/input_tokens {STEERING_PATH}
    /v1/chat/completions/render /v1/chat/completions/derender /v1/completions/render /v1/completions/derender
    /v1/messages/render /v1/responses/render /cohere/v2/chat/render /parse_function_call /separate_reasoning
"""
_READS = """
    / /health /v1/health /ping /ready /readyz /version /props /models /v1/models /v1/audio/voices
    /api/version /api/status /api/tags /api/ps /api/experimental/model-recommendations
"""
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
_OLLAMA_PATH = re.compile(r"/api/(?!v\d)")  # other servers put OpenAI's API under /api/v1
_CODECS = {path: codec for codec, paths in _INFERENCE.items() for path in paths.split()}


def codec_of(path: str) -> Codec:
    if codec := _CODECS.get(path):
        return codec
    if _OLLAMA_PATH.match(path):
        return _OLLAMA
    return _ANTHROPIC if path.startswith("/v1/messages") else _UNKNOWN


_TENANT_ROUTES = {
    (method, path): Route(codec_of(path), purpose, for_tenants=True, takes_json=takes_json)
    for methods, paths, purpose, takes_json in (
        (b"POST", " ".join(_CODECS), Purpose.WORK, True),
        (b"PUT", "/generate /encode /classify /v1/rerank", Purpose.WORK, True),  # as SGLang allows
        (b"POST", _INFERENCE_BY_FORM, Purpose.WORK, False),
        (b"POST", _CHEAP_POSTS, Purpose.METADATA, True),
        (b"GET HEAD OPTIONS", _READS, Purpose.METADATA, False),
        (b"OPTIONS", " ".join(_CODECS), Purpose.METADATA, False),
    )
    for method in methods.split()
    for path in paths.split()
}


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
