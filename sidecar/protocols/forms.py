"""Reads the fields that place a request from a multipart form, as audio and image routes send it."""

import contextlib

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from sidecar.protocols.reading import Json

_MAX_PARTS, _MAX_FIELD_BYTES = 256, 1024


def is_form(content_type: bytes) -> bool:
    return content_type.lstrip()[:19].lower() == b"multipart/form-data"


def parse_form(body: bytes, content_type: bytes) -> Json:
    """The model that it names, if any. The backend is left to complain of a broken form."""
    boundary = parse_options_header(content_type.decode("latin-1"))[1].get("boundary", "")
    name, model = None, b""
    with contextlib.suppress(MultipartError):
        for event in PushMultipartParser(boundary, max_segment_count=_MAX_PARTS).parse(body):
            if isinstance(event, MultipartSegment):
                name = event.name
            elif event and name == "model":
                model = bytes(event[:_MAX_FIELD_BYTES])
    return {"model": model.decode(errors="replace")} if model else {}
