import pytest
from prometheus_client.parser import text_string_to_metric_families

from predictor import load_predictor
from sidecar.forecasting.lineage import Generation
from tests.support.proxy import chat, eventually, wire

ROLLBACK = "/api/v1/predictor/rollback"
FRAME = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'


@pytest.fixture
async def proxy(start):
    """With a custom predictor, which forecasts the number that a request begins with."""
    return await start(learning=True)


def answering(tokens_for, **more):
    async def answer(call):
        stated = int(call.json["messages"][0]["content"])
        call.reply({"usage": {"prompt_tokens": 3, "completion_tokens": tokens_for(stated)}}, **more)

    return answer


async def forecast(proxy, body):
    settled = len(proxy.records)
    await proxy.post(body)
    return (await proxy.record(settled)).predicted_tokens


async def metrics(proxy):
    families = text_string_to_metric_families((await proxy.admin("/metrics")).text)
    return {
        each.name.removeprefix("headway_predictor_"): each.value for of in families for each in of.samples
    }


async def test_a_custom_predictor_is_calibrated_and_scored(proxy, backend):
    assert "rank_correlation" not in await metrics(proxy)
    backend.handler = answering(lambda stated: 3 * stated)
    for stated in range(100, 220):
        predicted = await forecast(proxy, chat(str(stated)))
    assert predicted == pytest.approx(3 * stated, rel=0.03)

    view, found = (await proxy.admin("/api/v1/predictor")).json(), await metrics(proxy)
    accuracy = view["accuracy"]
    assert (view["generation"], view["observations"], view["counts"]["answers"]) == (0, 0, 120)
    assert (accuracy["ranking"], found["beats_chance"], found["state_ok"]) == ("better than chance", 1, 1)
    assert found["raw_error_tokens"] == accuracy["raw_error_tokens"] == 319
    assert found["error_tokens"] == accuracy["error_tokens"] < 20
    assert found["rank_correlation"] == accuracy["tau"] > 0.9
    assert found["coverage_ratio"] == accuracy["coverage"] > 0.7


async def test_it_says_when_ranking_is_no_better_than_chance(proxy, backend, caplog):
    backend.handler = answering(lambda stated: 1000 - stated)
    for number in range(110):
        await proxy.post(chat(str(100 + number * 37 % 110 * 7)))
    assert (await proxy.admin("/api/v1/predictor")).json()["accuracy"]["ranking"] == "no better than chance"
    assert (await metrics(proxy))["beats_chance"] == 0
    await eventually(lambda: "no better than chance" in caplog.text)


@pytest.mark.parametrize(("fields", "status"), [({"max_tokens": 5}, 200), ({"n": 2}, 200), ({}, 500)])
async def test_capped_shared_and_failed_answers_are_not_lengths(proxy, backend, fields, status):
    backend.handler = answering(lambda stated: 5, status=status)
    for _ in range(10):
        await proxy.post(chat("400", **fields))
    assert await forecast(proxy, chat("400")) == 400
    assert (await proxy.admin("/api/v1/predictor")).json()["accuracy"]["answers"] <= 1


async def test_autocomplete_teaches_how_long_it_stays_and_not_a_length(proxy, backend):
    for number in range(10):
        reader, writer = await proxy.connect(wire(chat("400", stream=True, stop=["\n\n"])))
        call = await backend.next_call()
        call.start()
        call.send(FRAME * 8)
        await reader.readuntil(FRAME)
        writer.close()
        record = await proxy.record(number)
    assert (record.predicted_tokens, record.estimate.answer.p50) == (8, 400)
    backend.handler = answering(lambda stated: stated)
    assert await forecast(proxy, chat("400")) == 400


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://other.example", "Host": "other.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:1"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({}, 200),
    ],
)
async def test_only_the_admin_ports_own_pages_and_programs_can_roll_back(proxy, headers, status):
    generations = proxy.headway.learner.generations
    generations.append(Generation(load_predictor(), 1))
    assert (await proxy.admin(ROLLBACK, "POST", headers=headers)).status_code == status
    assert (await proxy.admin("/api/v1/predictor")).json()["generation"] == (0 if status == 200 else 1)


async def test_rollback_needs_the_token_a_post_and_a_learned_model(start):
    proxy, token = await start(learning=True, admin_token="s3"), {"Authorization": "Bearer s3"}
    assert (await proxy.admin(ROLLBACK, "POST")).status_code == 401
    assert (await proxy.admin(ROLLBACK, headers=token)).status_code == 405
    refusal = await proxy.admin(ROLLBACK, "POST", headers=token)
    assert (refusal.status_code, refusal.json()) == (409, {"detail": "no learned model is serving"})


@pytest.mark.parametrize(
    ("settings", "retrains"),
    [
        ({"predictor": None}, False),
        ({"predictor": None, "keep_observations": True}, True),
        ({"keep_observations": True}, False),
    ],
    ids=["by default", "if asked", "a custom predictor"],
)
async def test_it_says_whether_it_retrains(start, settings, retrains):
    view = (await (await start(learning=True, **settings)).admin("/api/v1/predictor")).json()
    assert (view["learning"], view["retrains"]) == (True, retrains)
