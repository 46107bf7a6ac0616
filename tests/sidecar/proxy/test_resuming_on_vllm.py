"""What vLLM is sent to go on with an answer, and when it is left alone. The stand-in follows its source."""

import asyncio
import json

import pytest

from tests.support.backend import ScriptedBackend
from tests.support.engine import ASK, events_in, text_in
from tests.support.proxy import CHAT, chat, eventually

BATCH, INTERACTIVE = {"X-Headway-Class": "batch"}, {"X-Headway-Class": "interactive"}
COMPLETIONS = "/v1/completions"
PROMPT = f"<user>{ASK}</><assistant>"
THINKING, TEXT = [{"reasoning": "Let"}, {"reasoning": " me"}], [{"content": "Well"}, {"content": " then"}]


class StandIn:
    """A token is a byte. The first answer stalls after `first`, until it is left or told to end."""

    def __init__(self):
        self.reads_ids = self.continues = True
        self.prompt_end, self.thought = "", "<think>\n{}\n</think>\n\n"  # the template
        self.rest = [{"content": " more"}]
        self.first, self.prompts, self.bodies = [], [], []
        self.may_end, self.is_checked = asyncio.Event(), False

    async def __call__(self, call):
        body = call.json
        ids = body.get("kv_transfer_params", {}).get("prompt_token_ids") if self.reads_ids else None
        if call.target == "/tokenize":
            self.is_checked, tokens = True, list(self._render(body).encode())
            call.reply({"tokens": tokens, "count": len(tokens), "max_model_len": 4096})
        elif call.target == "/detokenize":
            call.reply({"prompt": bytes(body["tokens"]).decode()})
        elif ids and min(ids) < 0:
            call.reply({"error": {"param": "kv_transfer_params.prompt_token_ids"}}, 400)
        elif body.get("min_tokens", 0) > body.get("max_completion_tokens", 10**6):
            call.reply({"error": {"param": "min_tokens"}}, 400)
        elif not body.get("stream"):
            call.reply({})
        else:
            self.bodies.append(body)
            self.prompts.append(bytes(ids).decode() if ids else self._render(body))
            await self._answer(call, is_first=len(self.bodies) == 1)

    async def _answer(self, call, is_first):
        def send(delta, finish_reason=None):
            choice = {"text": delta.get("content", "")} if call.target == COMPLETIONS else {"delta": delta}
            event = {"id": "a", "choices": [choice | {"finish_reason": finish_reason}]}
            if finish_reason:
                event["usage"] = {"completion_tokens_details": {"reasoning_tokens": 1}}
            call.send(f"data: {json.dumps(event)}\n\n".encode())

        call.start()
        self.send = send
        for delta in self.first if is_first else self.rest:
            send(delta)
        if is_first:
            waits = [asyncio.create_task(each.wait()) for each in (self.may_end, call.hung_up)]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        if not call.hung_up.is_set():
            send({}, "stop")
            call.send(b"data: [DONE]\n\n")
            call.end()

    def _render(self, body):
        if "prompt" in body:
            return body["prompt"]
        text = "".join(
            f"<{turn['role']}>{self._thought(turn)}{turn['content']}</>" for turn in body["messages"]
        )
        if self.continues and body.get("continue_final_message"):
            return text.removesuffix("</>")
        return f"{text}<assistant>{self.prompt_end}"

    def _thought(self, turn):
        return self.thought.format(turn["reasoning"]) if turn.get("reasoning") else ""


@pytest.fixture
async def rig(start):
    async with ScriptedBackend("vllm") as backend:
        backend.handler = engine = StandIn()
        engine.proxy = await start(backend)
        yield engine


async def begin(engine, deltas, path=CHAT, **fields):
    engine.first, proxy = deltas, engine.proxy
    body = chat(ASK) if path == CHAT else {"model": "m", "prompt": ASK}
    long = proxy.post(body | {"stream": True} | fields, path, headers=BATCH | {"X-Request-Id": "long"})
    await eventually(lambda: any(job.progress.tokens for job in proxy.scheduler.running()))
    return long


async def paused(engine, deltas, path=CHAT, **fields):
    long = await begin(engine, deltas, path, **fields)
    await engine.proxy.post(chat("1"), headers=INTERACTIVE)
    return events_in((await long).content)


async def refused(engine, deltas, **fields):
    """Asserts that the check was made, and that the answer ran on."""
    long = await begin(engine, deltas, **fields)
    [job] = engine.proxy.scheduler.running()
    urgent = engine.proxy.post(chat("1"), headers=INTERACTIVE)
    await eventually(lambda: engine.is_checked and not engine.proxy.scheduler.is_stopping(job))
    engine.may_end.set()
    await asyncio.gather(long, urgent)
    assert len(engine.prompts) == 1


@pytest.mark.parametrize(
    ("template", "deltas", "written"),
    [
        ({}, THINKING, "<think>\nLet me"),
        ({"prompt_end": "<think>\n", "thought": ""}, THINKING, "<think>\nLet me"),
        (
            {"prompt_end": "<think>\n", "thought": ""},
            THINKING + TEXT,
            "<think>\nLet me\n</think>\n\nWell then",
        ),
        ({"continues": False}, TEXT, "Well then"),
        ({}, [{"reasoning": "\n\n"}, *TEXT], "<think>\n\n</think>\n\nWell then"),
    ],
    ids=["in thinking", "opened by the prompt", "dropped by the template", "closed", "blank thinking"],
)
async def test_token_ids_go_where_the_template_cannot(rig, template, deltas, written):
    vars(rig).update(template)
    events = await paused(rig, deltas)
    assert rig.prompts[1:] == [PROMPT + written]
    assert text_in(events).endswith(" more")


@pytest.mark.parametrize(
    ("setup", "deltas", "fields"),
    [
        ({"reads_ids": False}, THINKING, {}),
        ({"reads_ids": False, "continues": False}, TEXT, {}),
        ({"thought": "[THINK]{}[/THINK]"}, THINKING, {}),
        ({"prompt_end": "<think>\n"}, TEXT, {}),
        ({"prompt_end": "<|start|>assistant"}, TEXT, {}),
        ({}, THINKING, {"tools": [{}], "tool_choice": "none"}),
    ],
    ids=["ids ignored", "and closed", "other tags", "unseen thinking", "harmony", "tools left out"],
)
async def test_an_answer_that_might_go_on_wrongly_is_not_cut(rig, setup, deltas, fields):
    vars(rig).update(setup)
    await refused(rig, deltas, **fields)


async def test_usage_counts_the_thinking_on_both_sides_of_the_cut(rig):
    events = await paused(rig, THINKING)
    assert events[-1]["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(THINKING) + 1}


async def test_a_clients_own_token_ids_never_reach_the_engine(rig):
    await paused(rig, TEXT, kv_transfer_params={"prompt_token_ids": [65]})
    assert rig.prompts == [PROMPT, PROMPT + "Well then"]


async def test_text_that_the_parser_takes_for_thinking_reaches_the_client_as_text(rig):
    rig.rest = [{"reasoning": " and"}, {"reasoning": " more"}]
    events = await paused(rig, THINKING + TEXT)
    assert text_in(events) == "Well then and more"
    assert "".join(each["choices"][0]["delta"].get("reasoning", "") for each in events) == "Let me"


@pytest.mark.parametrize(("least", "left"), [(50, 41), (5, 0)])
async def test_a_completion_goes_on_with_what_is_left_of_its_limits(rig, least, left):
    events = await paused(rig, TEXT, COMPLETIONS, max_tokens=9000, min_tokens=least)
    assert rig.bodies[1] == rig.bodies[0] | {
        "prompt": ASK + "Well then",
        "max_tokens": 8991,
        "min_tokens": left,
    }
    assert "".join(event["choices"][0]["text"] for event in events) == "Well then more"


@pytest.mark.parametrize("ending", [".", " the"])
async def test_with_tools_text_is_cut_only_where_no_bracket_will_follow(rig, ending):
    long = await begin(rig, TEXT, tools=[{}])
    [job] = rig.proxy.scheduler.running()
    urgent = rig.proxy.post(chat("1"), headers=INTERACTIVE)
    await eventually(lambda: rig.proxy.scheduler.is_stopping(job))
    await asyncio.sleep(0.05)
    assert not rig.is_checked
    rig.send({"content": ending})
    await asyncio.gather(long, urgent)
    assert rig.prompts[1:] == [PROMPT + "Well then" + ending]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"stop": ["END"]}, "stop"),
        ({"presence_penalty": 0.5}, "sampling"),
        ({"frequency_penalty": -1}, "sampling"),
        ({"bad_words": ["a b"]}, "sampling"),
        ({"include_reasoning": False}, "thinking"),
        ({"thinking_token_budget": 0}, "thinking"),
        ({"structured_outputs": {"regex": "a+"}}, "grammar"),
        ({"prompt_logprobs": 0}, "logprobs"),
        ({"echo": True}, "api"),
        ({"return_token_ids": True}, "api"),
        ({"path": COMPLETIONS}, "api"),
    ],
    ids=str,
)
async def test_what_vllm_would_do_differently_after_a_cut_rules_one_out(rig, fields, why):
    long = await begin(rig, TEXT, **fields)
    assert [job.progress.interruption.name for job in rig.proxy.scheduler.running()] == ["NONE"]
    rig.may_end.set()
    await long
    await eventually(lambda: rig.proxy.records)
    assert rig.proxy.records[0].unpausable == why


@pytest.mark.parametrize(
    "fields",
    [{"stop": "\n"}, {"stop": "END", "include_stop_str_in_output": True}, {"presence_penalty": 0}],
    ids=str,
)
async def test_their_harmless_forms_do_not(rig, fields):
    assert text_in(await paused(rig, TEXT, **fields)) == "Well then more"
