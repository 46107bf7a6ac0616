import asyncio
import os
import signal

import pytest

from sidecar.config import load_settings, reloading
from tests.support.proxy import chat, eventually, settings_for


@pytest.fixture
async def followed(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "_POLL_S", 0.02)
    (file := tmp_path / "h.yaml").write_text("policy: fair")
    applied = []
    task = asyncio.create_task(reloading.follow(file, lambda: load_settings(file, {}, {}), applied.append))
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


@pytest.mark.parametrize("text", ["polcy: sjf", ""])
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
