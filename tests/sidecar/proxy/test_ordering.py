import pytest

from tests.support.proxy import chat, eventually


async def served_order(proxy, backend, bodies):
    proxy.post()
    call = await backend.next_call()
    for body in bodies:
        await proxy.enqueue(body)
    order = []
    for _ in bodies:
        call.reply({}, 400)
        call = await backend.next_call()
        order.append(bodies.index(call.json))
    return order


@pytest.mark.parametrize(
    ("policy", "order"), [("fair", [1, 2, 0]), ("aging", [1, 2, 0]), ("sjf", [1, 2, 0]), ("fifo", [0, 1, 2])]
)
async def test_short_requests_go_first(start, backend, policy, order):
    proxy = await start(policy=policy)
    assert await served_order(proxy, backend, [chat("900"), chat("5"), chat("200")]) == order


async def test_size_counts_the_prompt_and_the_token_limit_but_not_images(proxy, backend):
    image = [{"type": "text", "text": "100"}, {"type": "image_url", "image_url": {"url": "A" * 2_000_000}}]
    bodies = [chat("5 " + "long prompt " * 20_000), chat("300"), chat(image), chat("900", max_tokens=4)]
    assert await served_order(proxy, backend, bodies) == [3, 2, 1, 0]


async def test_a_waiting_requests_forecast_follows_calibration(start, backend):
    proxy = await start(learning=True)
    proxy.post(chat("400"))
    running = await backend.next_call()
    await proxy.enqueue(chat("400"))
    (job,), _ = proxy.scheduler.waiting_and_paused()
    await proxy.enqueue(chat("1"))  # takes the slot, so that the other still waits
    assert job.length.median == 400
    running.reply(
        {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 1, "completion_tokens": 4}}
    )
    await eventually(lambda: job.length.median < 300)
