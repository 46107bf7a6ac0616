"""The server under every fake engine in the tests.

The demo's simulated server only ever behaves well. This one sends whatever bytes a test gives it, and reads
requests with a parser that shares no code with the proxy.
"""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import h11

from testbed.servers import free_port

SSE, NDJSON = "text/event-stream", "application/x-ndjson"
HANGS = "hangs"
# A page is JSON, bytes, a status, or HANGS.
PROBES = {
    "ollama": {"/api/version": {"version": "0.24.0"}, "/api/tags": {"models": []}, "/api/ps": {"models": []}},
    "llama.cpp": {"/props": {"total_slots": 3, "build_info": "b1"}},
    "llama-cpp-python": {
        "/extras/tokenize/count": 405,
        "/openapi.json": {"info": {"title": "🦙 llama.cpp Python API", "version": "0.3.16"}},
        "/v1/models": {"data": [{"id": "m", "owned_by": "me"}]},
    },
    "openai": {"/v1/models": {"data": []}},
    "vllm": {
        "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]},
        "/metrics": b"vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n",
    },
}


@dataclass
class Call:
    """One request that reached the backend."""

    method: str
    target: str
    headers: list
    body: bytes
    connection: int
    writer: asyncio.StreamWriter
    hung_up: asyncio.Event

    @property
    def json(self):
        return json.loads(self.body)

    def header(self, name):
        return next((value for key, value in self.headers if key.lower() == name.lower()), None)

    def raw(self, data):
        if not self.writer.is_closing():
            self.writer.write(data)

    def reply(self, body=None, status=200, headers=""):
        data = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        head = (
            f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\n{headers}Content-Length: {len(data)}"
        )
        self.raw(head.encode() + b"\r\n\r\n" + data)

    def start(self, content_type=SSE):
        self.raw(
            f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        )

    def send(self, data):
        self.raw(b"%x\r\n%b\r\n" % (len(data), data))

    def end(self):
        self.raw(b"0\r\n\r\n")

    def die(self):
        self.writer.close()


class ScriptedBackend:
    """Answers probes itself. Other calls go to `handler` if one is set, else wait for `next_call`."""

    def __init__(self, kind="openai", tls=None, host="127.0.0.1", port=0):
        self.probes = dict(PROBES[kind])
        self.probe_status = 200
        self.handler = None
        self.calls = asyncio.Queue()
        self.host, self.port = host, port or free_port()
        self.probed = []  # the probes that have reached it
        self.writers = set()
        self._tls = tls
        self._connections = 0
        self._tasks = set()

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://{self.host}:{self.port}"

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        self._server = await asyncio.start_server(
            self._serve, self.host, self.port, ssl=self._tls, backlog=2048
        )

    async def stop(self):
        self._server.close()
        for writer in list(self.writers):
            writer.transport.abort()
        for task in self._tasks:
            task.cancel()
        await asyncio.sleep(0.01)

    async def next_call(self):
        return await asyncio.wait_for(self.calls.get(), 10)

    async def _serve(self, reader, writer):
        self._connections += 1
        number, hung_up = self._connections, asyncio.Event()
        self.writers.add(writer)
        try:
            with contextlib.suppress(OSError, h11.RemoteProtocolError):
                while request := await _read_request(reader):
                    self._route(Call(*request, number, writer, hung_up))
        finally:
            hung_up.set()
            self.writers.discard(writer)
            writer.close()

    def _route(self, call):
        if call.method == "GET" and (call.header("user-agent") or "").startswith("headway"):
            self.probed.append(call)
            if isinstance(page := self.probes.get(call.target, 404), int):
                call.reply(status=page)
            elif page != HANGS:
                call.reply(page, self.probe_status)
        elif self.handler:
            task = asyncio.create_task(self.handler(call))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            self.calls.put_nowait(call)


async def _read_request(reader):
    parser, head, body = h11.Connection(h11.SERVER, max_incomplete_event_size=2**20), None, bytearray()
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            if not (data := await reader.read(2**20)):
                return None
            parser.receive_data(data)
        elif isinstance(event, h11.Request):
            head = event
        else:
            body += event.data
    headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers.raw_items()]
    return head.method.decode(), head.target.decode(), headers, bytes(body)
