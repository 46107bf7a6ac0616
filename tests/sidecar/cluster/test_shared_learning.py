"""What replicas learn, on real Redis and on disk."""

import math
import random
import string

import pytest

from predictor import load_predictor
from tests.sidecar.forecasting.running import contents
from tests.support.proxy import chat, eventually, running_proxy
from tests.support.traffic import prompt

LEARNING = {"learning": True, "predictor": None}
TEMPLATE = "Now {} and then tell me all that you know of it."
DICTIONARY = [
    "".join(random.Random(seed).choices(string.ascii_lowercase, k=5 + seed % 6)) for seed in range(600)
]


@pytest.fixture(autouse=True)
def answers_as_long_as_the_seed(backend):
    async def answer(call):
        call.reply({"usage": {"prompt_tokens": 3, "completion_tokens": call.json["seed"]}})

    backend.handler = answer


def median(proxy, text):
    return proxy.headway.forecaster.estimate(prompt(text), "t").answer.p50


def rows_of(proxy):
    return proxy.headway.forecaster.serving.calibration.to_rows()


async def send(proxy, text, tokens):
    settled = len(proxy.records)
    await proxy.post(chat(text, seed=tokens, model="m"), headers={"X-Headway-Tenant": "t"})
    await proxy.record(settled)


async def test_a_replica_and_a_newcomer_know_what_another_learned(start, redis, tmp_path):
    one, other, frozen = [
        await start(redis=redis.url, state_dir=tmp_path / name, **LEARNING | {"learning": name != "frozen"})
        for name in ("one", "other", "frozen")
    ]
    before = median(frozen, "hi")
    for _ in range(20):
        await send(one, "hi", 5000)
    await eventually(lambda: median(other, "hi") > 3000)
    with redis.client() as client:
        (stream,) = client.keys("*:learned:*")
        client.xadd(stream, {"a later release": b'{"rows": 1}'})
        assert client.ttl(stream) > 0
    await send(one, "hi", 5000)
    newcomer = await start(redis=redis.url, state_dir=tmp_path / "newcomer", **LEARNING)
    await eventually(lambda: rows_of(newcomer) == rows_of(one))
    assert median(newcomer, "hi") > 3000 > median(frozen, "hi") == before


@pytest.mark.parametrize("command", ["xadd", "xrange"])
async def test_a_refusal_is_logged_once_and_sharing_outlasts_it_and_a_flush(
    start, start_redis, tmp_path, caplog, command
):
    redis = start_redis("--user", "default", "on", "nopass", "~*", "&*", "+@all", f"-{command}")
    one = await start(redis=redis.url, state_dir=tmp_path / "one", **LEARNING)
    await send(one, "hi", 5000)
    await eventually(lambda: "learns alone" in caplog.text)
    (line,) = (each for each in caplog.messages if "learns alone" in each)
    assert f"'{command}' command" in line and "5000" not in line and "[" not in line
    with redis.client() as client:
        client.execute_command("ACL", "SETUSER", "default", "+@all")
        client.flushall()
    other = await start(redis=redis.url, state_dir=tmp_path / "other", **LEARNING)
    await send(one, "hi", 5000)
    await eventually(lambda: rows_of(other) == rows_of(one))


def words_that_stand_out(proxy):
    """The attack: try each word in the known template, and see which ones learning has lengthened most."""
    forecaster = proxy.headway.forecaster
    prior, asked = load_predictor(), {word: prompt(TEMPLATE.format(word)) for word in DICTIONARY}
    rises = {
        word: math.log(forecaster.estimate(each, "t").answer.p50 / prior.predict(each).p50)
        for word, each in asked.items()
    }
    return {word for word, rise in rises.items() if rise > max(rises.values()) - 0.1}


@pytest.mark.slow
@pytest.mark.parametrize("opted_in", [False, True])
async def test_a_dictionary_finds_a_planted_word_only_if_the_operator_opts_in(
    start, backend, redis, tmp_path, opted_in
):
    (planted, *others), state_dir = DICTIONARY, tmp_path / "victim"
    settings = {"redis": redis.url, "state_dir": state_dir, "keep_observations": opted_in}
    async with running_proxy(backend, **settings, **LEARNING) as victim:
        for other in others[:130]:
            await send(victim, TEMPLATE.format(planted) + f" Unlike {other}.", 2000)
            await send(victim, TEMPLATE.format(other), 50)
        assert words_that_stand_out(victim) == {planted}  # so there is something to find

        if opted_in:
            await eventually(lambda: victim.headway.learner.counts.promoted, 120)
        else:
            from_redis = await start(redis=redis.url, state_dir=tmp_path / "empty", **LEARNING)
            await eventually(lambda: [row[:3] for row in rows_of(from_redis)] == [rows_of(victim)[0][:3]])
            assert len(words_that_stand_out(from_redis)) > 20
            with redis.client() as client:
                assert planted not in repr(client.xrange(*client.keys("*:learned:*")))

    from_disk = await start(state_dir=state_dir, **LEARNING)
    found = words_that_stand_out(from_disk)
    assert rows_of(from_disk) and (found == {planted} if opted_in else len(found) > 20)
    assert not any(planted.encode() in each for each in contents(state_dir).values())
