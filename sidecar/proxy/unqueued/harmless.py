"""What an ordinary tenant is shown of the metadata in which llama-server also keeps secrets and controls."""

from collections.abc import Sequence
from pathlib import PureWindowsPath
from urllib.parse import parse_qsl, urlencode

import orjson

from sidecar.fleet.backend import Backend
from sidecar.http.messages import RequestHead
from sidecar.protocols import Json
from sidecar.protocols.reading import json_object, section
from sidecar.proxy.unqueued.answer import Answer
from sidecar.proxy.unqueued.call import Call

PROPS_PATH = "/props"
_SHOWN_PROPS = frozenset(
    {
        *("default_generation_settings", "total_slots", "model_alias", "model_ftype", "modalities"),
        *("chat_template", "chat_template_tool_use", "chat_template_caps", "bos_token", "eos_token"),
        *("media_marker", "build_info", "is_sleeping", "role", "error"),
    }
)


def disarm_query(head: RequestHead) -> None:
    """In router mode, `reload` rereads the list of models, and asking for a model's properties loads it."""
    path, _, query = head.target.partition(b"?")
    pairs = [pair for pair in parse_qsl(query.decode("latin-1")) if pair[0] not in ("reload", "autoload")]
    if pairs and head.path == PROPS_PATH:
        pairs.append(("autoload", "false"))
    head.target = path + (f"?{urlencode(pairs)}".encode() if pairs else b"")


async def show_props(call: Call, backends: Sequence[Backend]) -> None:
    answer = await call.ask(Answer(backends[0]), b"GET")
    props = json_object(bytes(answer.body)) or {}
    shown = {name: value for name, value in props.items() if name in _SHOWN_PROPS}
    if isinstance(path := props.get("model_path"), str):  # clients take the model's name from it
        shown["model_path"] = PureWindowsPath(path).name  # which splits at either kind of slash
    call.respond(answer, orjson.dumps(shown))


def without_launch_settings(listing: Json) -> Json:
    """The router lists each model's command line, where a token may stand."""
    for model in models if isinstance(models := listing.get("data"), list) else ():
        for name in ("args", "preset") if isinstance(model, dict) else ():
            section(model, "status").pop(name, None)
    return listing
