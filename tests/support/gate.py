"""Stands between the proxy and a real engine, and stalls its streams where a test wants them cut."""

import asyncio
import re

import httpx

from tests.support.backend import ScriptedBackend

_FRAME = re.compile(rb"\A.*?\n\n|\A\{.*?\n", re.DOTALL)


class Gate(ScriptedBackend):
    """Each of `stops` ends one stream: after the frame that holds it, the gate waits for a hang-up."""

    def __init__(self, engine_url):
        super().__init__()
        self.engine_url, self.stops, self.stalled = engine_url, [], asyncio.Queue()
        self.streams = []  # the calls that got one

    def _route(self, call):
        self._tasks.add(task := asyncio.create_task(self._forward(call)))
        task.add_done_callback(self._tasks.discard)

    async def _forward(self, call):
        headers = {"Content-Type": "application/json"}
        async with (
            httpx.AsyncClient(base_url=self.engine_url, timeout=120, trust_env=False, verify=False) as http,
            http.stream(call.method, call.target, content=call.body, headers=headers) as reply,
        ):
            kind = reply.headers.get("content-type", "")
            if "stream" not in kind and "ndjson" not in kind:
                return call.reply(await reply.aread() or b" ", reply.status_code)
            self.streams.append(call)
            call.start(kind)
            stop, rest = self.stops.pop(0) if self.stops else None, await reply.aread()
        while frame := _FRAME.match(rest):
            call.send(frame[0])
            rest = rest[frame.end() :]
            if isinstance(stop, bytes) and stop in frame[0]:
                return self.stalled.put_nowait(call)
        return call.end()
