"""Takes a request out of the envelope that OpenAI's batch files put around it."""

from sidecar.tools.records.json_files import with_known_names
from sidecar.tools.records.record import Record

_ENVELOPE = ("custom_id", "method", "url", "body")
_GENERATING_ROUTES = ("/completions", "/responses")


def unwrapped(record: Record) -> Record:
    """Labels such as "output_tokens" may stand beside the body or in it. Other records are unchanged."""
    outer = record.body
    if "custom_id" in outer and isinstance(outer.get("response"), dict) and "body" in outer["response"]:
        raise record.error("this is a batch's result, which holds no prompt; give the batch's input file")
    if not isinstance(outer.get("body"), dict) or not ("custom_id" in outer or "url" in outer):
        return record
    if "url" in outer and not str(outer["url"]).rstrip("/").endswith(_GENERATING_ROUTES):
        raise record.wrong("url", "a route that generates text, such as /v1/chat/completions")
    labels = [(name, value) for name, value in outer.items() if name not in _ENVELOPE]
    return with_known_names(record, [*outer["body"].items(), *labels])
