"""The benchmarks' stand-in for vLLM. It does no work, so that all the cost is the proxy's.

The demo's simulated server would use more CPU than the proxies in front of it. This one parses no JSON, and
writes bytes that were encoded at start.

    python -m benchmarks.peers.mock PORT

`GET /timing?DELAY_S,CHUNKS,GAP_S` sets how it answers from then on.
"""

import asyncio
import sys
from typing import cast

import httptools
import orjson

from sidecar.app import run
from sidecar.http.messages import LAST_CHUNK, encode_chunk

MODEL = "mock"
_ENVELOPE = {"id": "chatcmpl-0123456789abcdef0123456789abcdef", "created": 1700000000, "model": MODEL}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_TOKENS = 40
_READ_BYTES = 2**16  # of a body, in search of `stream`


def _response(body: bytes, status: bytes = b"200 OK", kind: bytes = b"application/json") -> bytes:
    return b"HTTP/1.1 %b\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b" % (
        status,
        kind,
        len(body),
        body,
    )


def _frame(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    event = _ENVELOPE | {"object": "chat.completion.chunk", "choices": [choice]}
    return encode_chunk(b"data: %b\n\n" % orjson.dumps(event))


_MESSAGE = {"role": "assistant", "content": " word" * _TOKENS}
_WHOLE = {
    "object": "chat.completion",
    "choices": [{"index": 0, "message": _MESSAGE, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 480, "completion_tokens": _TOKENS, "total_tokens": 480 + _TOKENS},
}
_ANSWER = _response(orjson.dumps(_ENVELOPE | _WHOLE))
_WORDS = [_frame({"content": text}) for text in (" word", " words")]  # LiteLLM ends a stream that repeats one
_ENDING = _frame({}, "stop") + encode_chunk(b"data: [DONE]\n\n") + LAST_CHUNK
_PAGES = {
    b"/health": _response(b""),
    b"/version": _response(b'{"version":"0.0.0"}'),
    b"/v1/models": _response(orjson.dumps({"data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]})),
}


class _Engine:
    def __init__(self) -> None:
        self.delay_s, self.chunks, self.gap_s = 0.0, 1, 0.0
        self.running = self.tokens = 0

    def page(self, target: bytes) -> bytes:
        path, _, query = target.partition(b"?")
        if path == b"/timing":
            self.delay_s, chunks, self.gap_s = map(float, query.split(b","))
            self.chunks = int(chunks)
            return _PAGES[b"/health"]
        if path == b"/metrics":
            values = {
                "num_requests_running": self.running,
                "num_requests_waiting": 0,
                "generation_tokens_total": self.tokens,
            }
            lines = "".join(f"vllm:{name} {value}\n" for name, value in values.items())
            return _response(lines.encode(), kind=b"text/plain")
        return _PAGES.get(path) or _response(b"{}", b"404 Not Found")


class _Connection(asyncio.Protocol):
    def __init__(self, engine: _Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._target = self._body = b""
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = cast(asyncio.Transport, transport).write

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
            self._engine.running -= 1

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_body(self, data: bytes) -> None:
        if len(self._body) < _READ_BYTES:
            self._body += data

    def on_message_complete(self) -> None:
        engine, target, body = self._engine, self._target, self._body
        self._target = self._body = b""
        if not target.endswith(b"/chat/completions"):
            return self._write(engine.page(target))
        engine.running += 1
        if b'"stream":true' in body or b'"stream": true' in body:
            self._write(_STREAM_HEAD)
            self._stream(engine.chunks, self._loop.time())
        elif engine.delay_s:
            self._timer = self._loop.call_later(engine.delay_s, self._end, _ANSWER)
        else:
            self._end(_ANSWER)
        return None

    def _stream(self, chunks_left: int, due_s: float) -> None:
        if not chunks_left:
            return self._end(_ENDING)
        self._write(_WORDS[chunks_left % 2])
        self._engine.tokens += 1
        due_s += self._engine.gap_s
        self._timer = self._loop.call_at(due_s, self._stream, chunks_left - 1, due_s)
        return None

    def _end(self, data: bytes) -> None:
        self._write(data)
        self._timer = None
        self._engine.running -= 1
        self._engine.tokens += 1


async def _serve(port: int) -> None:
    engine = _Engine()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(engine), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    run(_serve(int(sys.argv[1])))
