import functools
from dataclasses import replace

import pytest

from sidecar.fleet.timings import FleetTimings
from tests.support.proxy import eventually, settings_for

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SQL = {"lora_name": "sql", "lora_path": "/adapters/sql"}
QUICK = FleetTimings(healthy_probe_s=0.1, unhealthy_probe_s=0.05)


@pytest.fixture
def start(start):
    return functools.partial(start, fleet_timings=QUICK)


@pytest.fixture
def engine(serve):

    async def serve_engine(base="m", kind="vllm"):
        server = await serve("vllm")
        server.listed, server.broken = [{"id": base, "owned_by": kind}], False
        server.probes = {"/v1/models": {"data": server.listed}}
        load, unload = (path if kind == "vllm" else path.removeprefix("/v1") for path in (LOAD, UNLOAD))

        async def handle(call):
            entry = {"id": call.json.get("lora_name"), "parent": base}
            if server.broken or call.target != (unload if entry in server.listed else load):
                return call.reply({"error": {"message": "not now"}}, 400)
            (server.listed.append if call.target == load else server.listed.remove)(entry)
            return call.reply(b"Success")

        server.handler = handle
        return server

    return serve_engine


def has_sql(*servers):
    return [len(each.listed) == 2 for each in servers]


async def test_an_adapter_reaches_its_base_models_backends_later_and_restarted_ones_too(start, engine):
    a, b, other, late = await engine(), await engine(kind="sglang"), await engine("other"), await engine()
    proxy = await start(a, b, other)
    vague = await proxy.post(SQL, LOAD)
    assert (vague.status_code, "one of m, other" in vague.text) == (400, True)
    assert (await proxy.post(SQL | {"base_model": "m"}, LOAD)).text == "Success"
    assert has_sql(a, b, other) == [True, True, False]
    assert "sql" in proxy.scheduler.backend("backend-2").capacity.adapters

    del a.listed[1:]
    proxy.headway.reconfigure(settings_for(a, b, other, late))
    await eventually(lambda: all(has_sql(a, late)))
    await eventually(
        lambda: all(proxy.fleet.backends[f"backend-{n}"].engine.has_model("sql") for n in (1, 4))
    )

    await b.stop()
    await eventually(lambda: proxy.fleet.backends["backend-2"].problem)
    assert (await proxy.post({"lora_name": "sql"}, "/unload_lora_adapter")).status_code == 200
    await b.start()
    await eventually(lambda: not any(has_sql(a, b, other, late)))
    assert not proxy.fleet.adapters.wanted


async def test_a_partial_failure_is_named_and_mended(start, engine):
    a, b = await engine(), await engine()
    proxy, b.broken = await start(a, b, fleet_timings=replace(QUICK, adapter_retry_s=0.05)), True
    response = await proxy.post(SQL, LOAD)
    assert response.status_code == 502
    assert "done on backend-1, but backend-2 answered 400 (not now)" in response.text
    b.broken = False
    await eventually(lambda: all(has_sql(a, b)))


async def test_an_adapter_that_all_refuse_gets_their_own_error_and_is_not_kept(start, engine):
    proxy = await start(a := await engine())
    a.broken = True
    response = await proxy.post(SQL, LOAD)
    assert (response.status_code, response.json()) == (400, {"error": {"message": "not now"}})
    assert not proxy.fleet.adapters.wanted
