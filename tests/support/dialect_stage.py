"""A long answer in any API, of which a test sends each attempt's frames itself."""

import asyncio

from tests.support.answers import read_reply, read_stream
from tests.support.dialects import DIALECTS, TEXT, Run, tokens_of
from tests.support.engine import ASK, FakeEngine
from tests.support.pausing_stage import BATCH, INTERACTIVE
from tests.support.proxy import chat, eventually

SPEECH = tokens_of(TEXT, "One", " two", " three", " four")
CALL = tokens_of("write", '{"text":', '"half', ' whole"}')
TOOLS = [{"type": "function", "name": "write"}]
WITH_TURNS = [dialect for dialect in DIALECTS if dialect.calls_tools and not dialect.note]


def dialects(engine, path=""):
    return [dialect for dialect in WITH_TURNS if dialect.engine == engine and path in dialect.path]


class DialectStage(FakeEngine):
    def __init__(self, dialect, serve, start):
        super().__init__(dialect.engine, [token.text for token in SPEECH], only=ASK)
        self.dialect, self._serve, self._start = dialect, serve, start
        self.attempts, self._numbered = asyncio.Queue(), 0

    async def __call__(self, call):
        is_for_one_token = 1 in (call.json.get("max_tokens"), call.json.get("options", {}).get("num_predict"))
        if call.target == self.dialect.path and ASK.encode() in call.body and not is_for_one_token:
            self.attempts.put_nowait(call)
        else:
            await super().__call__(call)

    async def open(self, backends=1, **settings):
        self.backends = [await self._serve(self.kind) for _ in range(backends)]
        for backend in self.backends:
            backend.probes["/props"] = {"total_slots": 1, "default_generation_settings": {"n_ctx": 4096}}
            backend.probes["/api/ps"] = {"models": [{"name": "m:latest"}]}
            backend.handler = self
        self.proxy = await self._start(*self.backends, **settings)

    def request(self, *, stream=True, tools=False, **fields):
        typed = [{"name": "write"}] if self.dialect.path == "/v1/messages" else TOOLS
        return self.dialect.request(ASK, stream=stream, **fields) | ({"tools": typed} if tools else {})

    async def begin(self, headers=None, **fields):
        headers = BATCH | {"X-Request-Id": "long"} | (headers or {})
        self.long = self.proxy.post(self.request(**fields), self.dialect.path, headers=headers)
        return await self.next_attempt()

    async def next_attempt(self):
        self.attempt = await asyncio.wait_for(self.attempts.get(), 10)
        self._numbered += 1
        return self.attempt

    def frames_of(self, script, skipped=0):
        return self.dialect.frames(Run(script[skipped:], self._numbered, skipped))

    async def say(self, script, until):
        """Sends the first attempt up to the frame that holds `until`, and waits for the proxy to have it."""
        frames = self.frames_of(script)
        count = next(count for count, frame in enumerate(frames, 1) if until in frame)
        self.attempt.start(self.dialect.content_type)
        self.attempt.send(b"".join(frames[:count]))
        await eventually(lambda: self.progress.tokens == count)
        return frames[count:]

    def finish(self, script, skipped=0):
        self.attempt.start(self.dialect.content_type)
        self.attempt.send(b"".join(self.frames_of(script, skipped)))
        self.attempt.end()

    def ask(self):
        return self.proxy.post(chat("1", stream=False), headers=INTERACTIVE)

    async def pause(self):
        """Lets an urgent request by, and returns the attempt that follows."""
        self.ask()
        (await asyncio.wait_for(self.urgent.get(), 10)).reply({}, 400)
        return await self.next_attempt()

    @property
    def progress(self):
        return next(job.progress for job in self.proxy.scheduler.running() if job.id == "long")

    async def answer(self):
        reply, path = (await self.long).raise_for_status(), self.dialect.path
        is_a_stream = reply.headers["content-type"] == self.dialect.content_type
        return read_stream(path, reply.content) if is_a_stream else read_reply(path, reply.json())

    async def record(self):
        return await eventually(
            lambda: next((each for each in self.proxy.records if each.id == "long"), None)
        )
