"""The real proxy in the test's own event loop, and ways to talk to it."""

import asyncio
import contextlib
import json
import re

import httpx

from predictor import Forecast
from sidecar.app import Headway
from sidecar.config import Settings
from sidecar.fleet.health import NOT_REACHED
from tests.support.backend import PROBES

CHAT = "/v1/chat/completions"


class StatedLength:
    """Forecasts the number that the last turn begins with."""

    def predict(self, prompt):
        match = re.match(r"\d+", prompt.turns[-1].text)
        tokens = float(match[0]) if match else 100.0
        return Forecast(tokens * 0.8, tokens, tokens * 1.2, tokens)


def chat(text="hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


def wire(body=None, path=CHAT, headers=""):
    data = json.dumps(body or chat()).encode()
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode()
        + data
    )


async def eventually(condition, timeout_s=10):
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


class Proxy:
    def __init__(self, headway, records, http):
        self.headway = headway
        self._records = records
        self.http = http
        self.scheduler = headway.dispatcher.view
        self.fleet = headway.fleet
        self._tasks = []
        self._writers = []

    @property
    def records(self):
        self.headway.records.flush()
        return self._records

    def post(self, body=None, path=CHAT, **options):
        """Sends in the background; await the result for the response."""
        if "content" not in options:
            options["json"] = chat() if body is None else body
        self._tasks.append(asyncio.create_task(self.http.post(path, **options)))
        return self._tasks[-1]

    async def enqueue(self, body=None, path=CHAT, **options):
        """Like `post`, but returns only once the request waits."""
        before = self.scheduler.waiting_count
        task = self.post(body, path, **options)
        await eventually(lambda: self.scheduler.waiting_count > before)
        return task

    async def connect(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(self.headway.url).port)
        self._writers.append(writer)
        writer.write(data)
        return reader, writer

    async def raw(self, data):
        """Everything that the proxy sends until it closes."""
        reader, _ = await self.connect(data)
        return await asyncio.wait_for(reader.read(), 10)

    async def admin(self, path, method="GET", **options):
        return await self.http.request(method, self.headway.admin_url + path, **options)

    async def record(self, index=0):
        await eventually(lambda: len(self.records) > index)
        return self.records[index]

    async def close(self):
        for task in self._tasks:
            task.cancel()
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _entry_for(backend):
    """Ruling out every engine takes a probe for each, so a plain backend is declared as such."""
    is_plain = getattr(backend, "probes", None) == PROBES["openai"]
    return {"url": backend.url, "kind": "openai" if is_plain else "auto"}


def settings_for(*backends, **settings):
    defaults = {
        "backends": [_entry_for(backend) for backend in backends],
        "listen": "127.0.0.1:0",
        "admin_listen": "127.0.0.1:0",
        "slots": 1,
        "predictor": "tests.support.proxy:StatedLength",
        "gpu": "off",  # so that the machine's own GPUs play no part
        "learning": False,  # so that a forecast does not depend on the answers before it
    }
    return Settings.model_validate(defaults | settings)


def _is_detected_or_down(backend):
    return backend.problem != NOT_REACHED and (backend.detected or backend.problem)


@contextlib.asynccontextmanager
async def running_proxy(*backends, detected=True, **settings):
    """Keywords that end in `_timings` or `_limits` go to `Headway`, and the rest are settings."""
    records = []
    injected = {name: settings.pop(name) for name in list(settings) if name.endswith(("_timings", "_limits"))}
    settings = settings_for(*backends, **settings)
    async with Headway(settings, records.append, **injected) as headway:
        # Start-up gives a backend only a moment to be detected, and a busy machine can need longer.
        fleet = headway.fleet.backends.values()
        if detected:
            await eventually(lambda: all(map(_is_detected_or_down, fleet)))
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=headway.url, timeout=20, limits=limits, verify=False) as http:
            proxy = Proxy(headway, records, http)
            try:
                yield proxy
            finally:
                await proxy.close()


def status_and_body(received):
    head, _, body = received.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


async def assert_serves_another(proxy, backend):
    """A request sent now is answered, and nothing else holds a slot or a body afterwards."""
    pending = proxy.post(chat("neighbour"))
    while b"neighbour" not in (call := await backend.next_call()).body:
        pass
    call.reply({"for": "neighbour"})
    assert (await pending).json() == {"for": "neighbour"}
    headway = proxy.headway
    await eventually(lambda: not (headway.budget.held_bytes or headway.tracker.in_flight))
