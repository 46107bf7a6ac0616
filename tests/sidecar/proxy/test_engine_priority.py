"""The engine's own priority is ours to set, and never a client's."""

import gzip
import json
import math
import time

import pytest

from tests.support.proxy import chat, eventually

HEADERS = {"X-Vllm-Priority": "-9", "x-override-priority": "9"}
PLAIN = b'{"model":"m","priority":-9,"seed":123456789012345678901234567890,"kv_transfer_params":{"a":1}}'
DISGUISES = {
    "plain": (PLAIN, None),
    "twice": (PLAIN[:-1] + b',"priority":-8}', None),
    "escaped": (PLAIN.replace(b"priority", rb"pri\u006Frity"), None),
    "compressed": (gzip.compress(PLAIN), "gzip"),
    "falsely said to be compressed": (PLAIN, "gzip"),
    "unknown coding": (PLAIN, "br"),
    "with NaN": (PLAIN.replace(b"1}", b"NaN}"), None),
    "UTF-16": (PLAIN.decode().encode("utf-16"), None),
    "byte order mark": (PLAIN.decode().encode("utf-8-sig"), None),
}


@pytest.fixture
def before(start, backend):
    return lambda slots=8, policy="fair", **settings: start(
        backends=[{"url": backend.url, **settings}], slots=slots, policy=policy
    )


async def sent(proxy, backend, body=None, *, answer=True, **options):
    pending = proxy.post(body, **options)
    call = await backend.next_call()
    if answer:
        call.reply()
        await pending
    return call


@pytest.mark.parametrize(
    "settings", [{"kind": "vllm"}, {"kind": "sglang"}, {"priority": "lower-first"}], ids=str
)
async def test_no_disguise_gets_a_clients_priority_through(before, backend, settings):
    proxy = await before(**settings)
    for name, (content, coding) in DISGUISES.items():
        headers = HEADERS | ({"Content-Encoding": coding} if coding else {})
        call = await sent(proxy, backend, content=content, headers=headers)
        pairs = json.loads(call.body, object_pairs_hook=list)
        if "priority" in settings:
            assert pairs.pop(1)[1] not in (-9, -8), name
        assert pairs == [("model", "m"), ("seed", 123456789012345678901234567890)], name
        assert [call.header(each) for each in (*HEADERS, "content-encoding")] == [None] * 3, name

    response = await proxy.post(content=PLAIN[:-1])
    assert (response.status_code, "may not name priority" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("vllm", b'{ "tools":[{"priority": 1.50}] }'),
        ("vllm", b"not JSON"),
        ("vllm", b"{ }"),
        ("openai", PLAIN),
    ],
)
async def test_other_bodies_keep_their_bytes(before, backend, kind, content):
    call = await sent(await before(kind=kind), backend, content=content, headers=HEADERS)
    assert (call.body, [call.header(each) for each in HEADERS]) == (content, [None, None])


async def priorities(proxy, backend, header, asks):
    calls = [
        await sent(proxy, backend, chat(text), answer=False, headers=HEADERS | {"X-Headway-Class": name})
        for name, text in asks
    ]
    assert [list(call.json) for call in calls] == [["model", "messages", "priority"]] * len(asks)
    assert [call.header(header) for call in calls] == [str(call.json["priority"]) for call in calls]
    return [call.json["priority"] for call in calls]


ASKS = [
    ("standard", "5000"),
    ("standard", "1"),
    ("standard", "90000"),
    ("batch", "1"),
    ("interactive", "90000"),
    ("agent", "90000"),
]


async def test_vllm_is_given_class_and_then_order(before, backend):
    proxy = await before(kind="vllm", priority="lower-first")
    middle, short, long, batch, interactive, agent = await priorities(proxy, backend, "x-vllm-priority", ASKS)
    assert interactive < agent < short < middle < long < batch


async def test_sglang_is_given_no_reason_to_preempt_within_a_class(before, backend):
    proxy = await before(kind="sglang", priority="higher-first")
    given = await priorities(proxy, backend, "x-override-priority", ASKS)
    middle, short, long, batch, interactive, agent = given
    assert short > middle > long
    assert min(interactive - agent, agent - short, long - batch) > 10
    assert short - long < 10


@pytest.mark.parametrize("key", [math.inf, -1e300])
@pytest.mark.parametrize("extreme", [("interactive", "standard"), ("agent", "batch")], ids=str)
async def test_any_key_stays_within_its_class(before, backend, key, extreme):
    proxy = await before(kind="vllm", priority="lower-first")
    proxy.scheduler.policy.key = lambda job: key if job.service_class in extreme else -key
    standard, batch, interactive, agent = await priorities(proxy, backend, "x-vllm-priority", ASKS[2:])
    assert -(2**31) <= interactive < agent < standard < batch < 2**31


async def test_order_holds_within_int32_over_decades_and_across_replicas(before, backend, monkeypatch):
    """To the loop's clock these come at one moment, as they may on machines that started years apart."""
    replicas = [await before(slots=16, kind="vllm", priority="lower-first") for _ in range(2)]
    now_s, by_time = time.time(), []
    for turn, days in enumerate((0, 0.001, 17, 25, 50, 365, 3650, 10_000)):
        monkeypatch.setattr(time, "time", lambda days=days: now_s + days * 86_400)
        asks = [(name, "1") for name in ("interactive", "agent", "standard", "batch")]
        by_time.append(await priorities(replicas[turn % 2], backend, "x-vllm-priority", asks))
    in_order = [priority for of_class in zip(*by_time, strict=True) for priority in of_class]
    assert in_order == sorted(set(in_order))
    assert -(2**31) <= in_order[0] < in_order[-1] < 2**31
    assert by_time[1][0] - by_time[0][0] >= 86


PREEMPTING = {
    "version": "1.0.1",
    "enable_priority_scheduling": True,
    "priority_scheduling_preemption_threshold": 10,
}


@pytest.mark.parametrize(
    ("setup", "priority", "passes"),
    [
        ({}, "higher-first", True),
        ({"schedule_low_priority_values_first": True}, "lower-first", True),
        ({}, "lower-first", False),
        ({}, "none", False),
        ({"enable_priority_scheduling": False}, "higher-first", False),
        ({"disable_priority_preemption": True}, "higher-first", False),
        ({"priority_scheduling_preemption_threshold": 100}, "higher-first", False),
    ],
)
async def test_an_urgent_request_passes_our_limit_only_if_sglang_would_make_room(
    before, backend, setup, priority, passes
):
    backend.probes["/server_info"] = PREEMPTING | setup
    proxy = await before(slots=1, kind="sglang", priority=priority)
    holder = await sent(proxy, backend, chat("9000"), answer=False, headers={"X-Headway-Class": "batch"})
    urgent = proxy.post(chat("1"), headers={"X-Headway-Class": "interactive"})
    if not passes:
        await eventually(lambda: proxy.scheduler.waiting_count)
        holder.reply()
    call = await backend.next_call()
    if passes:
        lead = (call.json["priority"] - holder.json["priority"]) * (1 if priority == "higher-first" else -1)
        assert lead > 10 and not holder.hung_up.is_set()
    call.reply()
    assert (await urgent).status_code == 200
