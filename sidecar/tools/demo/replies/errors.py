"""Errors, in the shape of each of Ollama's APIs."""

from sidecar.tools.demo.replies.base import Json


def error_body(path: str, status: int, message: str) -> Json:
    """An error as the API that owns `path` words it."""
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    if path.startswith("/api/"):
        return {"error": message}
    if path == "/v1/messages":
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
