"""What was learned of a backend's capacity outlasts a restart, but only as a starting point."""

import json
import stat

import pytest

from sidecar.fleet.timings import FleetTimings
from tests.sidecar.fleet.slotted import MODEL, Ollama, ask, proxy_for, slots
from tests.support.proxy import eventually

QUICK = FleetTimings(healthy_probe_s=0.02, busy_scrape_s=0.01, slot_probe_s=0.05)
ONLY_IF_CONTENDED = FleetTimings(healthy_probe_s=600, slot_probe_s=0.05)


@pytest.fixture
def file(state_dir):
    state_dir.mkdir()
    return state_dir / "capacity.json"


def remember(file, backend, slots):
    """As version 1 writes it."""
    learned = {"slots": {"m:latest": slots}, "limit": None}
    file.write_text(json.dumps({"version": 1, "backends": {f"ollama {backend.url}": learned}}))


def send(proxy, count, stream=False):
    for _ in range(count):
        proxy.post(ask("900", stream), "/api/chat")


async def find_slots(backend, count, **options):
    backend.handler = engine = Ollama(count)
    async with proxy_for(backend, **options) as proxy:
        send(proxy, count + 2)
        await eventually(lambda: slots(proxy) == len(engine.running) == count)


async def test_ollamas_slots_are_known_before_the_first_request_after_a_restart(ollama, state_dir):
    await find_slots(ollama, 3)
    async with proxy_for(ollama) as proxy:
        assert slots(proxy) == 3
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (state_dir, state_dir / "capacity.json")]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize("event", ["unloads", "restarts"])
async def test_they_outlast_the_model_and_the_server(ollama, event):
    ollama.handler = engine = Ollama(2)
    async with proxy_for(ollama, learning=False) as proxy:
        watched = proxy.fleet.backends["backend-1"]
        send(proxy, 2)
        await eventually(lambda: len(engine.running) == 2)
        engine.finish(), engine.finish()
        await proxy.record(1)
        ollama.probes["/api/ps"] = {"models": []}
        if event == "restarts":
            await ollama.stop()
            await eventually(lambda: watched.problem)
            await ollama.start()
        await eventually(lambda: not (watched.problem or watched.engine.loaded))
        await proxy.fleet.check_now([watched])
        assert slots(proxy) == 2


async def test_a_raised_count_is_found(ollama, file):
    remember(file, ollama, 2)
    await find_slots(ollama, 4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("clients", [3, 9], ids=["nobody waits here", "saturated"])
async def test_a_lowered_count_is_found(ollama, file, clients, stream):
    remember(file, ollama, 4)
    ollama.handler = engine = Ollama(1)
    async with proxy_for(ollama, QUICK) as proxy:
        send(proxy, clients, stream)
        known = proxy.fleet.backends["backend-1"].engine.known_slots  # without one that is only on trial
        while known() > 1:
            await eventually(lambda: len(engine.running + engine.waiting) > known())
            answered = len(proxy.records)
            engine.finish()
            await proxy.record(answered)
            send(proxy, 1, stream)
    async with proxy_for(ollama) as proxy:
        assert slots(proxy) == 1


async def test_a_lowered_count_is_found_when_answers_end_before_a_probe_gives_up(ollama, file):
    remember(file, ollama, 4)
    async with proxy_for(ollama, FleetTimings(healthy_probe_s=600, slot_probe_s=600)) as proxy:
        send(proxy, 5)
        calls = [await ollama.next_call() for _ in range(5)]
        (probe,) = (call for call in calls if call.target == "/api/generate")
        for call in [call for call in calls if call is not probe][:3]:  # with two slots, it waits for three
            call.reply({"done": True})
        await proxy.record(2)
        probe.reply()
        await eventually(lambda: slots(proxy) == 2)


async def test_a_count_that_streams_bear_out_is_never_lowered(ollama, file):
    remember(file, ollama, 3)
    ollama.handler = engine = Ollama(3)
    async with proxy_for(ollama, ONLY_IF_CONTENDED) as proxy:
        send(proxy, 3, stream=True)
        await eventually(lambda: sum(bool(job.progress.tokens) for job in proxy.scheduler.running()) == 3)
        send(proxy, 1, stream=True)
        await eventually(lambda: MODEL in proxy.scheduler.backend("backend-1").capacity.found_full)
        assert (slots(proxy), len(engine.running)) == (3, 3)


async def test_a_count_that_is_still_right_is_regained_after_its_test(ollama, file):
    remember(file, ollama, 3)
    ollama.handler = engine = Ollama(3)
    async with proxy_for(ollama, ONLY_IF_CONTENDED) as proxy:
        send(proxy, 6)
        await eventually(lambda: slots(proxy) == 2)
        proxy.fleet.membership.watchers["backend-1"].search.patience_s = 600  # the next probe finds a slot
        engine.finish()
        await eventually(lambda: slots(proxy) == len(engine.running) == 3)


async def test_a_batching_engines_limit_is_handed_to_the_next_run(serve):
    vllm = await serve("vllm")
    idle = vllm.probes["/metrics"]
    async with proxy_for(vllm, QUICK) as proxy:
        for _ in range(7):
            proxy.post()
        await eventually(lambda: vllm.calls.qsize() == 7)
        vllm.probes["/metrics"] = b"vllm:num_requests_running 4\nvllm:num_requests_waiting 3\n"
        await eventually(lambda: proxy.scheduler.backend("backend-1").known_limit == 4)
    vllm.probes["/metrics"] = idle
    for _ in range(2):  # a run with no traffic forgets nothing
        async with proxy_for(vllm) as proxy:
            assert proxy.scheduler.backend("backend-1").known_limit == 4
    vllm.probes = {"/v1/models": {"data": [{"id": "m"}]}}  # another engine takes the port
    async with proxy_for(vllm) as proxy:
        assert proxy.scheduler.backend("backend-1").known_limit is None


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"version": 1, "backends": 7}', 0, "9", 10**30])
async def test_a_damaged_file_is_ignored_and_replaced(ollama, file, damage):
    file.write_bytes(damage) if isinstance(damage, bytes) else remember(file, ollama, damage)
    await find_slots(ollama, 2)
    async with proxy_for(ollama) as proxy:
        assert slots(proxy) == 2


@pytest.mark.parametrize(("content", "learning"), [('{"version": 2}', True), ("{}", False)])
async def test_a_newer_file_is_left_alone_and_so_is_any_with_learning_off(ollama, file, content, learning):
    file.write_text(content)
    await find_slots(ollama, 2, learning=learning)
    assert file.read_text() == content


async def test_a_directory_that_cannot_be_written_costs_nothing(ollama, state_dir, caplog):
    state_dir.write_text("a file is in its place")
    await find_slots(ollama, 3)
    assert sum("capacity.json" in each.message for each in caplog.records) == 1


async def test_proxies_that_share_a_directory_keep_each_others_figures(ollama, serve):
    other = await serve("ollama")
    other.probes = ollama.probes
    ollama.handler = engine = Ollama(2)
    async with proxy_for(ollama) as proxy:
        await find_slots(other, 3)
        send(proxy, 3)
        await eventually(lambda: len(engine.running) == 2)
    for backend, count in ((ollama, 2), (other, 3)):
        async with proxy_for(backend) as proxy:
            assert slots(proxy) == count
