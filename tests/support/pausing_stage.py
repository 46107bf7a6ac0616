"""A long answer that a test speaks frame by frame, and holds at any phase of its pause."""

import asyncio
import gzip
import json

from tests.support.backend import NDJSON, SSE
from tests.support.proxy import CHAT, chat, eventually
from tests.support.resumable import ASK, PROMPT_TOKENS, events_in

BATCH, INTERACTIVE = {"X-Headway-Class": "batch"}, {"X-Headway-Class": "interactive"}


class Stage:
    """An engine whose tokens are words, with a proxy before it."""

    def __init__(self, backend, native, start):
        self.backend, self.native, self._start = backend, native, start
        self.path = "/api/chat" if native else CHAT
        self.thinking = "thinking" if native else "reasoning_content"
        self.legs, self.urgent, self.probes = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.checking, self.counting = asyncio.Event(), asyncio.Event()
        self.may_render, self.may_count = asyncio.Event(), asyncio.Event()
        self.may_render.set()
        self.may_count.set()
        self.render_status, self.turn_end, self.shows_thinking = 200, "", True

    async def __call__(self, call):
        body = json.loads(gzip.decompress(call.body)) if call.header("content-encoding") else call.json
        if call.target == "/api/generate":
            self.probes.put_nowait(call)
        elif call.target == "/tokenize":
            call.reply({"tokens": [0] * self._count(body["content"])})
        elif call.target == "/apply-template" or body.get("_debug_render_only"):
            self.checking.set()
            await self.may_render.wait()
            rendered = self._render(body)
            call.reply(
                {"prompt": rendered, "_debug_info": {"rendered_template": rendered}}, self.render_status
            )
        elif body["messages"][0]["content"] != ASK:
            self.urgent.put_nowait(call)
        elif body["stream"]:
            self.legs.put_nowait(call)
        else:
            self.counting.set()
            await self.may_count.wait()
            call.reply({"prompt_eval_count": self._count(self._render(body))})

    def _render(self, body):
        turn = body["messages"][-1]
        if turn["role"] != "assistant":
            return "<assistant>"
        thinking = turn.get(self.thinking) if self.shows_thinking else None
        block = f"<think>{thinking}{'</think> ' if turn['content'] else ''}" if thinking else ""
        return f"<assistant>{block}{turn['content']}{self.turn_end}"

    def _count(self, rendered):
        return PROMPT_TOKENS + len(rendered.removeprefix("<assistant>").split())

    async def open(self, **settings):
        self.proxy = await self._start(self.backend, **settings)

    async def begin(self, *deltas, zipped=False, **fields):
        content = json.dumps(chat(ASK, stream=True, **fields)).encode()
        headers = BATCH | {"X-Request-Id": "long"} | ({"Content-Encoding": "gzip"} if zipped else {})
        self.long = self.proxy.post(
            path=self.path, content=gzip.compress(content) if zipped else content, headers=headers
        )
        await self.next_leg(*deltas)

    async def next_leg(self, *deltas):
        self.leg = await asyncio.wait_for(self.legs.get(), 5)
        self.leg.start(NDJSON if self.native else SSE)
        await self.say(*deltas)

    async def say(self, *deltas):
        for delta in ({"content": each} if isinstance(each, str) else each for each in deltas):
            self.leg.send(self._frame({"message": delta} if self.native else {"choices": [{"delta": delta}]}))
        await asyncio.sleep(0.03)

    def _frame(self, event):
        return (json.dumps(event) + "\n" if self.native else f"data: {json.dumps(event)}\n\n").encode()

    def last_frame(self, output_tokens=1):
        prompt_tokens = self._count(self._render(self.leg.json))
        if self.native:
            return self._frame(
                {"done": True, "prompt_eval_count": prompt_tokens, "eval_count": output_tokens}
            )
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
        return self._frame({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})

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
        await self.next_leg(*deltas)

    async def end(self):
        await asyncio.sleep(0.1)  # for a pause that should not come
        await eventually(lambda: not self.is_stopping())
        self.leg.send(self.last_frame())
        self.leg.end()
        return await self.result()

    async def result(self):
        self.content = (await asyncio.wait_for(self.long, 5)).content
        return events_in(self.content.replace(b": waiting\n\n", b"")), await self.record()

    async def record(self):
        return await eventually(
            lambda: next((each for each in self.proxy.records if each.id == "long"), None)
        )

    def is_stopping(self):
        return any(map(self.proxy.scheduler.is_stopping, self.proxy.scheduler.pool.running()))

    @property
    def engine(self):
        return self.proxy.headway.fleet.backends["backend-1"].engine
