"""What fuzzing has found, each with the answer that is right."""

import json

import httpx
import pytest

from sidecar.engines.base import Call
from sidecar.engines.resumption import find_resumption
from sidecar.engines.sglang import SGLang
from sidecar.engines.vllm import Vllm
from sidecar.protocols.continuations.ollama import OllamaChatContinuation
from sidecar.protocols.continuations.openai import ChatContinuation
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.unpausable import Unpausable
from tests.fuzz.targets import frames, http_requests, http_responses
from tests.support.proxy import CHAT, chat

DEEP = "[" * 300 + "]" * 300
PADDED_LENGTH = b"Content-Length: " + b"0" * 4400 + b"2\r\n\r\nab"


def engine_that_answers(kind, content):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=content))
    return kind(httpx.AsyncClient(base_url="http://backend", transport=transport), None)


def after_two_tokens(kind):
    continuation = kind()
    continuation.delivered(frames.OLLAMA if kind is OllamaChatContinuation else frames.OPENAI)
    continuation.cut(decode_s=1.0)
    return continuation


async def test_a_request_length_with_thousands_of_leading_zeros_is_read_or_refused():
    echo, _ = await http_requests.served([b"POST / HTTP/1.1\r\nHost: a\r\n" + PADDED_LENGTH])
    assert [head.content_length for head in echo.heads] == [2] or echo.refusals == [400]


@pytest.mark.parametrize("status", [b"000", b"099", b"199"])
async def test_a_body_under_no_final_status_is_not_delivered(status):
    response = b"HTTP/1.1 %b X\r\nContent-Length: 2\r\n\r\nab" % status
    assert http_responses.received(b"GET", [response]) == (None, None, False)


def test_a_resumed_count_may_outgrow_64_bits():
    mended = after_two_tokens(OllamaChatContinuation).mend(
        b'{"prompt_eval_count":9,"eval_count":%d}\n' % (2**64 - 1)
    )
    assert json.loads(mended) == {"prompt_eval_count": 7, "eval_count": 2**64 + 1}


def test_a_resumed_usage_that_is_not_numbers_is_left_alone():
    frame = b'data: {"usage":{"prompt_tokens":null,"prompt_tokens_details":{"cached_tokens":8}}}\n\n'
    assert after_two_tokens(ChatContinuation).mend(frame) == frame


@pytest.mark.parametrize(
    ("kind", "framing"), [(OllamaChatContinuation, "%s\n"), (ChatContinuation, "data: %s\n\n")]
)
def test_a_frame_too_deep_to_write_passes_as_it_is_and_ends_pausing(kind, framing):
    continuation, frame = after_two_tokens(kind), (framing % f'{{"a":{DEEP}}}').encode()
    assert continuation.mend(frame) == frame
    continuation.delivered(frame)
    assert (continuation.at_cut_point(), continuation.unpausable) == (False, Unpausable.API)


async def test_a_request_too_deep_to_write_is_not_paused():
    engine, deep = engine_that_answers(Vllm, b'{"tokens":[1],"prompt":"a"}'), json.loads(DEEP)
    continuation = after_two_tokens(ChatContinuation)
    assert (
        await find_resumption(engine, Call(CHAT, chat(unrendered=deep)), continuation, Words(text="a"))
        is Unpausable.API
    )
    assert await engine.count_prompt(CHAT, chat(deep)) is None


async def test_series_that_add_up_to_an_impossible_load_are_refused():
    page = b"".join(b'vllm:num_requests_running{engine="%d"} 9e18\n' % rank for rank in range(3))
    engine = engine_that_answers(Vllm, page + b"vllm:num_requests_waiting 0\n")
    assert await engine.load() is None
    assert "impossible" in engine.metrics_problem


@pytest.mark.parametrize(
    ("kind", "page"),
    [
        (Vllm, b'vllm:cache_config_info{block_size="999999999999999",num_gpu_blocks="99999"} 1\n'),
        (SGLang, b"".join(b'sglang:max_total_num_tokens{dp_rank="%d"} 9e18\n' % rank for rank in range(3))),
    ],
    ids=["vllm", "sglang"],
)
async def test_an_impossible_cache_size_is_unknown(kind, page):
    engine = engine_that_answers(kind, page)
    await engine.refresh()
    assert engine.capacity().kv_tokens is None
