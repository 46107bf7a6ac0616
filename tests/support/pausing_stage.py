"""A long answer that a test speaks frame by frame, and holds at any phase of its pause."""

import asyncio
import gzip
import json

from tests.support.engine import ASK, FakeEngine, events_in
from tests.support.proxy import CHAT, chat, eventually

BATCH, INTERACTIVE = {"X-Headway-Class": "batch"}, {"X-Headway-Class": "interactive"}


class Stage(FakeEngine):
    """An engine whose tokens are words, with a proxy before it."""

    def __init__(self, backend, kind, start):
        super().__init__(kind, tokens=(), only=ASK)
        self.backend, self._start = backend, start
        self.path = "/api/chat" if self.native else CHAT
        self.attempts = asyncio.Queue()

    async def generate(self, call):
        self.attempts.put_nowait(call)

    async def open(self, **settings):
        self.proxy = await self._start(self.backend, **settings)

    async def begin(self, *deltas, zipped=False, **fields):
        content = json.dumps(chat(ASK, stream=True, **fields)).encode()
        headers = BATCH | {"X-Request-Id": "long"} | ({"Content-Encoding": "gzip"} if zipped else {})
        self.long = self.proxy.post(
            path=self.path, content=gzip.compress(content) if zipped else content, headers=headers
        )
        await self.next_attempt(*deltas)

    async def next_attempt(self, *deltas):
        self.attempt = await asyncio.wait_for(self.attempts.get(), 5)
        self.attempt.start(self.stream_type)
        await self.say(*deltas)

    async def say(self, *deltas):
        for delta in ({"content": each} if isinstance(each, str) else each for each in deltas):
            self.attempt.send(
                self.frame({"message": delta} if self.native else {"choices": [{"delta": delta}]})
            )
        await asyncio.sleep(0.03)

    def last_frame(self, output_tokens=1):
        prompt_tokens = self.prompt_tokens(self.attempt.json)
        if self.native:
            return self.frame({"done": True, "prompt_eval_count": prompt_tokens, "eval_count": output_tokens})
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
        return self.frame({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})

    def ask(self):
        return self.proxy.post(chat("1", stream=False), self.path, headers=INTERACTIVE)

    async def ask_and_hold_the_check(self):
        self.may_render.clear()
        urgent = self.ask()
        await asyncio.wait_for(self.checking.wait(), 5)
        return urgent

    async def urgent_call(self):
        return await asyncio.wait_for(self.urgent.get(), 5)

    async def pause_then(self, *deltas):
        self.ask()
        (await self.urgent_call()).reply({}, 400)
        await self.next_attempt(*deltas)

    async def end(self):
        await asyncio.sleep(0.1)  # for a pause that should not come
        await eventually(lambda: not self.is_stopping())
        self.attempt.send(self.last_frame())
        self.attempt.end()
        return await self.result()

    async def result(self):
        self.content = (await asyncio.wait_for(self.long, 5)).content
        return events_in(self.content.replace(b": waiting\n\n", b"")), await self.record()

    async def record(self):
        return await eventually(
            lambda: next((each for each in self.proxy.records if each.id == "long"), None)
        )

    def is_stopping(self):
        return any(map(self.proxy.scheduler.is_stopping, self.proxy.scheduler.running()))

    @property
    def engine(self):
        return self.proxy.headway.fleet.backends["backend-1"].engine
