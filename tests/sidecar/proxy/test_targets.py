import asyncio

import pytest

from policies.config import DEFAULT_CLASSES
from policies.job import ServiceClass
from policies.view import BackendView
from sidecar.proxy.usage import met_targets
from tests.support.proxy import chat


@pytest.mark.parametrize(
    ("first_token_s", "total_s", "tokens", "met"),
    [
        (1.9, 2.8, 11, True),
        (2.1, 2.2, 11, False),
        (0.1, 1.2, 11, False),
        (None, 2.9, 11, True),
        (None, 3.1, 11, False),
        (None, 1.9, 0, True),
        (None, 2.1, 0, False),
    ],
)
def test_targets_of_two_seconds_and_a_tenth(first_token_s, total_s, tokens, met):
    assert met_targets(DEFAULT_CLASSES[ServiceClass.INTERACTIVE], first_token_s, total_s, tokens) is met


async def test_a_slow_answer_is_no_goodput(start, backend):
    proxy = await start(classes={"standard": {"ttft_s": 1e-6}})
    pending = proxy.post(chat())
    call = await backend.next_call()
    await asyncio.sleep(0.005)  # the loop's clock counts whole milliseconds
    call.reply()
    assert ((await pending).status_code, (await proxy.record()).log_fields()["met_targets"]) == (200, False)
    assert 'headway_goodput_requests_total{class="standard"} 0.0' in (await proxy.admin("/metrics")).text


async def test_the_slots_metric_shows_a_learned_limit(start, monkeypatch):
    proxy = await start(slots="auto")
    monkeypatch.setattr(BackendView, "slots", lambda backend, queue_key: 37)
    assert 'headway_backend_slots{backend="backend-1"} 37.0' in (await proxy.admin("/metrics")).text
