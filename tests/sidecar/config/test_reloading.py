import asyncio
import json
import os
import signal
import sys

import httpx
import pytest

from sidecar.config import load_settings, reloading
from tests.support.proxy import CHAT, chat, eventually, settings_for


@pytest.fixture
async def followed(tmp_path):
    (file := tmp_path / "h.yaml").write_text("policy: fair")
    applied = []
    task = asyncio.create_task(
        reloading.follow(file, lambda: load_settings(file, {}, {}), applied.append, poll_s=0.02)
    )
    await asyncio.sleep(0)
    yield file, applied
    task.cancel()


async def test_a_change_or_sighup_reloads(followed):
    file, applied = followed
    file.write_text("policy: sjf")
    await eventually(lambda: applied)
    os.kill(os.getpid(), signal.SIGHUP)
    await eventually(lambda: len(applied) == 2)
    assert [each.policy for each in applied] == ["sjf", "sjf"]


@pytest.mark.parametrize("text", ["polcy: sjf", "", "# only the first line has been saved\n"])
async def test_a_bad_or_empty_file_keeps_the_old_settings_with_one_line(followed, caplog, text):
    file, applied = followed
    file.write_text(text)
    await eventually(lambda: caplog.text)
    await asyncio.sleep(0.1)
    assert (applied, caplog.text.count("keeping the old configuration")) == ([], 1)


async def test_new_settings_apply_to_a_busy_proxy_and_drop_nothing(start, backend, caplog):
    proxy = await start(policy="fifo")
    pending, first = [proxy.post()], await backend.next_call()
    pending += [await proxy.enqueue(chat(max_tokens=limit)) for limit in (300, 2)]

    tenants = [{"name": "a", "keys": ["k"]}]
    proxy.headway.reconfigure(
        settings_for(backend, policy="sjf", slots=2, tenants=tenants, listen="127.0.0.1:1")
    )
    second = await backend.next_call()
    assert second.json["max_tokens"] == 2
    assert (await proxy.post()).status_code == 401
    assert "a restart is needed to change listen" in caplog.text

    first.reply()
    second.reply()
    (await backend.next_call()).reply()
    assert [(await each).status_code for each in pending] == [200, 200, 200]


async def test_reloading_outlives_any_failure(caplog):
    task = asyncio.create_task(reloading.follow(None, lambda: 1 / 0, print))
    await asyncio.sleep(0)
    for count in (1, 2):
        os.kill(os.getpid(), signal.SIGHUP)
        await eventually(lambda count=count: caplog.text.count("keeping the old configuration") == count)
    task.cancel()


@pytest.mark.slow
async def test_a_real_process_follows_its_file_and_rotates_a_key_on_sighup(tmp_path, backend):
    file, key_file = tmp_path / "h.yaml", tmp_path / "key"
    open_to_all = f"listen: 127.0.0.1:0\nadmin_listen: 127.0.0.1:0\nbackends: [url: '{backend.url}']\n"
    file.write_text(open_to_all)
    key_file.write_text("old")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sidecar", "serve", "--config", file, stderr=asyncio.subprocess.PIPE
    )

    async def logged(words):
        async with asyncio.timeout(60):
            while words not in (line := json.loads(await process.stderr.readline()))["message"]:
                pass
        return line

    try:
        async with httpx.AsyncClient(base_url=(await logged("listening"))["url"], timeout=60) as http:

            async def admitted():
                answers = {
                    key: await http.get("/headway/requests/1", headers={"x-api-key": key})
                    for key in ("old", "new")
                }
                return [key for key, answer in answers.items() if answer.status_code != 401]

            pending, call = asyncio.create_task(http.post(CHAT, json=chat())), await backend.next_call()
            file.write_text(open_to_all + "tenants: [{name: a, keys: ['file:key']}]")
            await logged("configuration reloaded")
            assert await admitted() == ["old"]
            key_file.write_text("new")
            process.send_signal(signal.SIGHUP)
            await logged("configuration reloaded")
            file.write_text(open_to_all + "tenats: []")
            await logged("h.yaml:4: tenats: is not a setting; did you mean tenants?")
            assert await admitted() == ["new"]
            call.reply()
            assert (await pending).status_code == 200
    finally:
        process.kill()
        await process.wait()


async def test_removing_the_keys_forwards_no_waiting_requests_key(start, backend):
    proxy = await start(tenants=[{"name": "a", "keys": ["k"]}])
    proxy.post(headers={"x-api-key": "k"})
    running = await backend.next_call()
    await proxy.enqueue(headers={"x-api-key": "k"})
    proxy.headway.reconfigure(settings_for(backend))
    running.reply()
    assert (await backend.next_call()).header("x-api-key") is None
