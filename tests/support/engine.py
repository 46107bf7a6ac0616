"""The tests' fake engine, and the faults that it can be given."""

import asyncio
import gzip
import json
import re
import zlib

from tests.support.backend import NDJSON, SSE

TOKENS = ["Once", " upon", " a", " time", ",", "\n", "\n", "é", " ", "1", "2", ' "ends"', ".", " The", " end"]
ANSWER = "".join(TOKENS)
PROMPT_TOKENS = 20
ASK = "900000 words, please"
_ASSISTANT = "<assistant>"


class FakeEngine:
    """A ScriptedBackend's handler that renders, tokenizes and goes on from an open turn, as `kind` does.

    Every prompt counts as PROMPT_TOKENS, and is answered with `tokens`. Each of `faults` takes over one
    answer. If `only` is given, calls with any other prompt are left in `urgent` for the test to answer.
    """

    def __init__(self, kind, tokens=TOKENS, only=None):
        self.kind, self.tokens, self._only = kind, tokens, only
        self.native = kind == "ollama"
        self.stream_type = NDJSON if self.native else SSE
        self.thinking = "thinking" if self.native else "reasoning_content"
        self.closes_turn, self.turn_end, self.shows_thinking = False, "", True  # the chat template
        self.render_status = 200
        self.shown = {"modelfile": "PARSER cogito"}  # which rules out a raw prompt, and a cut in thinking
        self.checking, self.counting = asyncio.Event(), asyncio.Event()
        self.may_render, self.may_count = asyncio.Event(), asyncio.Event()
        self.may_render.set()
        self.may_count.set()
        self._token = re.compile("|".join([*map(re.escape, sorted(tokens, key=len)[::-1]), r"\s*\S+"]))
        self._vocabulary = {}
        self.reset()

    def reset(self, *faults):
        self.faults = list(faults)
        self.attempts = []  # the body of each request for an answer
        self.urgent, self.probes = asyncio.Queue(), asyncio.Queue()

    async def __call__(self, call):
        body = json.loads(gzip.decompress(call.body)) if call.header("content-encoding") else call.json
        if call.target == "/api/show":
            call.reply(self.shown)
        elif call.target == "/api/generate":
            self.probes.put_nowait(call)
        elif call.target == "/tokenize":
            tokens = self._tokenize(body.get("content") or self._render(body))
            ids = [zlib.crc32(token.encode()) for token in tokens]
            self._vocabulary.update(zip(ids, tokens, strict=True))
            call.reply({"tokens": ids, "count": len(ids), "max_model_len": 4096})
        elif call.target == "/detokenize":
            call.reply({"prompt": "".join(self._vocabulary[token] for token in body["tokens"])})
        elif call.target == "/apply-template" or body.get("_debug_render_only"):
            self.checking.set()
            await self.may_render.wait()
            text = self._render(body)
            call.reply({"prompt": text, "_debug_info": {"rendered_template": text}}, self.render_status)
        elif self._only and body["messages"][0]["content"] != self._only:
            self.urgent.put_nowait(call)
        elif self.native and body.get("stream") is False:  # Ollama has no other way to count tokens
            self.counting.set()
            await self.may_count.wait()
            call.reply({"prompt_eval_count": self.prompt_tokens(body)})
        else:
            await self.generate(call)

    async def generate(self, call):
        self.attempts.append(body := call.json)
        call.stream_type = self.stream_type
        call.frames = self.frames(self.prompt_tokens(body) - PROMPT_TOKENS, len(self.attempts))
        await (self.faults.pop(0) if self.faults else self.answer)(call)

    async def answer(self, call):
        if call.json.get("stream"):
            await cuts(None, "ends")(call)
        else:
            call.reply({"choices": [{"message": {"content": "".join(self.tokens)}, "finish_reason": "stop"}]})

    def frames(self, skipped=0, attempt=1):
        """The stream that follows the first `skipped` tokens. Except on Ollama, it opens with the role."""
        rest, prompt_tokens = self.tokens[skipped:], PROMPT_TOKENS + skipped
        if self.native:
            events = [{"message": {"role": "assistant", "content": token}, "done": False} for token in rest]
            events.append({"done": True, "prompt_eval_count": prompt_tokens, "eval_count": len(rest)})
            return list(map(self.frame, events))
        role = {"role": "assistant", "content": "" if self.kind == "vllm" else None}
        deltas = [role, *({"content": token} for token in rest)]
        events = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]
        events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        if self.kind != "vllm":
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(rest)}
            events.append({"choices": [], "usage": usage})
        return [*(self.frame(event | {"id": f"attempt-{attempt}"}) for event in events), b"data: [DONE]\n\n"]

    def frame(self, event):
        line = json.dumps(event, ensure_ascii=False)
        return (f"{line}\n" if self.native else f"data: {line}\n\n").encode()

    def prompt_tokens(self, body):
        return len(self._tokenize(self._render(body)))

    def _render(self, body):
        if not (turns := body.get("messages")):
            return str(body.get("prompt"))
        text = "".join(f"<{turn['role']}>{self._thought(turn)}{turn.get('content')}" for turn in turns)
        if turns[-1]["role"] != "assistant":
            return text + _ASSISTANT
        is_told_to_go_on = body.get("continue_final_message") and not body.get("add_generation_prompt", True)
        if self.closes_turn or (self.kind == "vllm" and not is_told_to_go_on):
            return f"{text}<end>{_ASSISTANT}"
        return text + self.turn_end

    def _thought(self, turn):
        thinking = self.shows_thinking and turn.get(self.thinking)
        return f"<think>{thinking}{'</think> ' if turn['content'] else ''}" if thinking else ""

    def _tokenize(self, text):
        """The open turn is split into the answer's own tokens, or else into words."""
        prompt, marker, opened = text.rpartition(_ASSISTANT) if _ASSISTANT in text else (text, "", "")
        return [prompt + marker, *[""] * (PROMPT_TOKENS - 1), *self._token.findall(opened)]


def replies(body=None, status=200):
    async def fault(call):
        call.reply(body, status)

    return fault


def cuts(at_byte, then, tail=b""):
    """Sends the answer up to a byte, and `tail` with it; then `dies`, `hangs` or `ends`."""

    async def fault(call):
        call.start(call.stream_type)
        if data := b"".join(call.frames)[:at_byte] + tail:
            call.send(data)
        await _finish(call, then)

    return fault


def stalls(at_byte, go_on):
    """Sends the answer up to a byte and, once `go_on` is set, the rest a frame at a time."""

    async def fault(call):
        stream = b"".join(call.frames)
        call.start(call.stream_type)
        call.send(stream[:at_byte])
        await go_on.wait()
        for piece in re.findall(rb"[^\n]*\n+", stream[at_byte:]):
            await asyncio.sleep(0.003)
            call.send(piece)
        call.end()

    return fault


def streams(count, then):
    """Sends that many frames, or not even a head for None; then `dies`, `hangs`, `ends` or `errs` as vLLM."""

    async def fault(call):
        if count is not None:
            call.start(call.stream_type)
            for frame in call.frames[:count]:
                call.send(frame)
                await asyncio.sleep(0.002)
        if then == "errs":
            call.send(
                b'data: {"error": {"message": "Internal server error", "code": 500}}\n\ndata: [DONE]\n\n'
            )
        await _finish(call, then)

    return fault


async def _finish(call, how):
    if how == "hangs":
        await call.hung_up.wait()
    else:
        (call.die if how == "dies" else call.end)()


# What befalls the attempt that resumes an answer.
RESUME_FAULTS = {"refused": replies({"error": "no"}, 500), "dies": cuts(0, "dies"), "stops": cuts(0, "ends")}


def events_in(content):
    lines = [line.removeprefix("data: ") for line in content.decode().splitlines() if line]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def text_in(events):
    parts = (event.get("message") or (event.get("choices") or [{}])[0].get("delta") or {} for event in events)
    return "".join(part.get("content") or "" for part in parts)
