"""The gateway before a real API server. The test plays the kubelet and the EndpointSlice controller."""

import asyncio
import contextlib
import ipaddress
import socket
import ssl

import httpx
import psutil
import pytest
import trustme

from testbed import servers
from testbed.servers.kubernetes import KubeApiServer
from tests.e2e import waiting
from tests.k8s.kubelet import Headway, Pod
from tests.k8s.rendering import rendered
from tests.support.backend import ScriptedBackend
from tests.support.pods import endpoint, endpoint_slice, mount_account
from tests.support.proxy import eventually, running_proxy

NAMESPACE = "gateway-test"
SLICES = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"


@pytest.fixture
def own_address():
    """The API server refuses an endpoint on loopback."""
    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.family == socket.AF_INET:
                address = ipaddress.ip_address(each.address)
                if not address.is_loopback and not address.is_link_local:
                    return each.address
    pytest.skip("needs an IPv4 address of this machine that is not loopback")


@pytest.fixture(scope="module")
def kube(cluster_tools):
    with KubeApiServer() as server:
        yield server


async def stream(call):
    call.start()
    for _ in range(5):
        call.send(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
        await asyncio.sleep(0.04)
    call.send(b"data: [DONE]\n\n")
    call.end()


async def test_it_follows_a_rollout_under_load_with_only_its_own_rights(
    own_address, kube, monkeypatch, tmp_path, caplog
):
    def publish(service, pod, **conditions):
        manifest = endpoint_slice(pod, endpoint(pod, own_address, **conditions), service=service)
        headers, query = {"Content-Type": "application/apply-patch+yaml"}, {"fieldManager": "test"}
        kube.admin.patch(f"{SLICES}/{pod}", json=manifest, headers=headers, params=query).raise_for_status()

    def answers_from(pod):
        return sum(each.headers.get("x-headway-backend") == pod for each in responses)

    async def send_until_stopped():
        while not stop.is_set():
            responses.append(await proxy.post())

    kube.create_namespace(NAMESPACE)
    manifests = {each["kind"]: each for each in rendered("gateway", "-n", NAMESPACE)}
    kube.create(manifests["ServiceAccount"], NAMESPACE)
    account = manifests["Deployment"]["spec"]["template"]["spec"]["serviceAccountName"]
    token, authority = kube.token_of(account, NAMESPACE), kube.ca_file.read_text()
    mount_account(
        monkeypatch, tmp_path, api_port=kube.port, authority=authority, token=token, namespace=NAMESPACE
    )
    responses, stop = [], asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        # With one address to go round, each Service has one pod at a time, on a port of its own.
        pods = {}
        for service in ("blue", "green"):
            pods[service] = await stack.enter_async_context(ScriptedBackend(host=own_address))
            pods[service].handler = stream
            publish(service, f"{service}-0", ready=True)
        publish("unrelated", "unrelated-0", ready=True)
        backends = [
            {"url": f"http://blue:{pods['blue'].port}", "service": "blue"},
            {"url": f"http://green:{pods['green'].port}", "service": f"{NAMESPACE}/green"},
        ]
        # With no retries, a request sent to a pod that has gone would fail.
        settings = {"backends": backends, "slots": 2, "retries": {"max_retries": 0}}
        proxy = await stack.enter_async_context(running_proxy(**settings))
        assert "RBAC refuses" in (await proxy.admin("/readyz")).text

        for kind in ("Role", "RoleBinding"):
            kube.create(manifests[kind], NAMESPACE)
        await eventually(lambda: set(proxy.fleet.backends) == {"blue-0", "green-0"})
        clients = [asyncio.create_task(send_until_stopped()) for _ in range(6)]
        for generation in (0, 1):
            for service, server in pods.items():
                old, new = f"{service}-{generation}", f"{service}-{generation + 1}"
                await eventually(lambda old=old: answers_from(old))
                await asyncio.to_thread(publish, service, old, ready=False, serving=True, terminating=True)
                await eventually(lambda old=old: old not in proxy.fleet.backends, timeout_s=3)
                await server.stop()
                await asyncio.to_thread(publish, service, new, ready=False)
                (await asyncio.to_thread(kube.admin.delete, f"{SLICES}/{old}")).raise_for_status()
                await asyncio.sleep(0.1)
                assert new not in proxy.fleet.backends
                await server.start()
                await asyncio.to_thread(publish, service, new, ready=True)
                await eventually(lambda new=new: answers_from(new), timeout_s=3)
        stop.set()
        await asyncio.gather(*clients)
        assert {each.address for each in proxy.fleet.backends.values()} == {own_address}

    assert {(each.status_code, each.text.endswith("[DONE]\n\n")) for each in responses} == {(200, True)}
    assert caplog.text.count("cannot follow") == len(pods)


def account_environment(kube, pod, namespace, folder):
    """What a kubelet would mount and set. The mount's path is fixed, so Python moves it as it starts."""
    token = kube.token_of(pod.spec["serviceAccountName"], namespace)
    move = "import sidecar.fleet.kubernetes as k; k.ACCOUNT_DIRECTORY = k.Path(__file__).parent"
    files = {
        "token": token,
        "ca.crt": kube.ca_file.read_text(),
        "namespace": namespace,
        "sitecustomize.py": move,
    }
    assert pod.spec["automountServiceAccountToken"]
    for name, text in files.items():
        (folder / name).write_text(text)
    address = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(kube.port)}
    return address | {"PYTHONPATH": str(folder)}


async def until(check):
    """The backend shares this loop, so a check that blocks runs beside it."""
    await asyncio.to_thread(waiting.eventually, check)


async def test_a_replicas_shutdown_cuts_no_stream_running_or_waiting(own_address, kube, tmp_path):
    slots, linger_s, calls, may_finish = 2, 2, [], asyncio.Event()

    async def stream_when_told(call):
        calls.append(call)
        call.start()
        call.send(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
        await may_finish.wait()
        call.send(b"data: [DONE]\n\n")
        call.end()

    def ask(replica):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
        return asyncio.create_task(client.post(f"{replica.url}/v1/chat/completions", json=body))

    def waiting_at(replica):
        return sum(replica.metric("headway_waiting_requests"))

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("pool").configure_cert(tls)
    async with contextlib.AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedBackend("vllm", tls, own_address))
        engine.handler = stream_when_told
        client = await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=60))
        redis = stack.enter_context(servers.Redis())
        secret = {
            "redis-url": redis.url,
            "key": "the-pools-key",
            "ca.crt": authority.cert_pem.bytes().decode(),
        }
        pool = {"service": "pool", "port": engine.port, "podLabels": {"app": "pool"}, "kind": "vllm"}
        pool |= {"api_key": "file:/etc/headway-secret/key", "ca_file": "/etc/headway-secret/ca.crt"}
        values = {"pools": [pool], "lingerSeconds": linger_s, "drainSeconds": 30, "config": {"slots": slots}}
        manifests = rendered("gateway", values=values)
        kube.create_namespace("gateway")
        for each in (*manifests, endpoint_slice("pool", endpoint("pool-0", own_address, ready=True))):
            kube.create(each, "gateway")
        pods = [Pod(manifests, secret) for _ in range(2)]
        environment = account_environment(kube, pods[0], "gateway", tmp_path)
        old, new = [await asyncio.to_thread(stack.enter_context, Headway(pod, environment)) for pod in pods]
        await until(lambda: old.passes("readinessProbe") and new.passes("readinessProbe"))
        await until(lambda: all(each.metric("headway_cluster_replicas") == [2] for each in (old, new)))

        answers = [ask(old) for _ in range(slots + 2)]
        await until(lambda: len(calls) == slots and waiting_at(old) == 2)
        exit_status = asyncio.create_task(asyncio.to_thread(old.terminate))
        await until(lambda: '"draining"' in old.log)
        answers += [ask(old), ask(new)]  # its endpoint is removed a moment after the signal
        await asyncio.sleep(linger_s + 0.3)
        assert (len(calls), waiting_at(old), waiting_at(new)) == (slots, 3, 1)
        assert (old.passes("livenessProbe"), old.passes("readinessProbe")) == (True, False)
        may_finish.set()
        responses = await asyncio.gather(*answers)
        assert await exit_status == 0
        responses.append(await ask(new))

    assert {(each.status_code, each.text.endswith("[DONE]\n\n")) for each in responses} == {(200, True)}
    assert len(calls) == len(responses)  # none was sent twice
    assert {call.header("authorization") for call in calls + engine.probed} == {"Bearer the-pools-key"}
