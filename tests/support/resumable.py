"""A scripted engine that renders prompts and carries on an open turn, as the real ones do."""

import asyncio
import json
import re

from tests.support.backend import NDJSON, SSE

TOKENS = ["Once", " upon", " a", " time", ",", "\n", "\n", "é", " ", "1", "2", ' "ends"', ".", " The", " end"]
ANSWER = "".join(TOKENS)
PROMPT_TOKENS = 20
ASK = "900000 words, please"


class ResumableEngine:
    """The handler of a ScriptedBackend. The first leg stalls at byte `stall_at` until `go_on` is set."""

    def __init__(self, path):
        self.native = path == "/api/chat"
        self.closes_turn = False
        self.reset()

    def reset(self, stall_at=0, resume=None):
        self.stall_at, self.resume = stall_at, resume
        self.legs, self.urgent = [], asyncio.Queue()
        self.stalled, self.go_on, self.checked = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self, call):
        body = call.json
        if call.target == "/tokenize":
            call.reply({"tokens": [0] * self._count(body["content"])})
        elif call.target == "/apply-template" or body.get("_debug_render_only"):
            rendered = self._render(body)
            call.reply({"prompt": rendered, "_debug_info": {"rendered_template": rendered}})
            self.checked.set()
        elif body["messages"][0]["content"] != ASK:
            self.urgent.put_nowait(call)
        elif body.get("stream") is False:
            call.reply({"prompt_eval_count": self._count(self._render(body))})
        else:
            self.legs.append(body)
            await (self._later_leg if len(self.legs) > 1 else self._first_leg)(call)

    def frames(self, skipped=0, leg=1):
        usage = PROMPT_TOKENS + skipped, len(TOKENS) - skipped
        if self.native:
            events = [
                {"message": {"role": "assistant", "content": token}, "done": False}
                for token in TOKENS[skipped:]
            ]
            events.append({"done": True, "prompt_eval_count": usage[0], "eval_count": usage[1]})
            return [json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in events]
        deltas = [{"role": "assistant", "content": None}, *({"content": token} for token in TOKENS[skipped:])]
        events = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]
        events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        events.append({"choices": [], "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}})
        lines = [json.dumps(event | {"id": f"leg-{leg}"}, ensure_ascii=False) for event in events]
        return [f"data: {line}\n\n".encode() for line in [*lines, "[DONE]"]]

    async def _first_leg(self, call):
        stream = b"".join(self.frames())
        call.start(NDJSON if self.native else SSE)
        call.send(stream[: self.stall_at])
        self.stalled.set()
        await self.go_on.wait()
        for piece in re.findall(rb"[^\n]*\n+", stream[self.stall_at :]):
            await asyncio.sleep(0.003)
            call.send(piece)
        call.end()

    async def _later_leg(self, call):
        if self.resume == "refused":
            return call.reply({"error": "no"}, 500)
        frames = self.frames(self._count(self._render(call.json)) - PROMPT_TOKENS, len(self.legs))
        call.start(NDJSON if self.native else SSE)
        if self.resume is None:
            call.send(b"".join(frames))
        return call.die() if self.resume == "dies" else call.end()

    def _render(self, body):
        last = body["messages"][-1]
        opened = last["content"] if last["role"] == "assistant" else ""
        return f"<user>{ASK}<assistant>{opened}" + ("<end><assistant>" if opened and self.closes_turn else "")

    def _count(self, rendered):
        opened = rendered.partition("<assistant>")[2]
        return PROMPT_TOKENS + max(
            n for n in range(len(TOKENS) + 1) if opened.startswith("".join(TOKENS[:n]))
        )


def events_in(content):
    lines = [line.removeprefix("data: ") for line in content.decode().splitlines() if line]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def text_in(events):
    parts = (event.get("message") or (event.get("choices") or [{}])[0].get("delta") or {} for event in events)
    return "".join(part.get("content") or "" for part in parts)
