"""EndpointSlices, and the service account that a pod would find."""

from sidecar.fleet import kubernetes


def endpoint(pod, address, **conditions):
    reference = {"targetRef": {"kind": "Pod", "name": pod}} if pod else {}
    return {"addresses": [address], "conditions": conditions, **reference}


def endpoint_slice(name, *endpoints, service="pool", family="IPv4"):
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
        "addressType": family,
        "endpoints": list(endpoints) or None,
    }


def mount_account(monkeypatch, directory, *, api_port, authority, token, namespace):
    for name, text in {"ca.crt": authority, "token": token, "namespace": namespace}.items():
        (directory / name).write_text(text)
    monkeypatch.setattr(kubernetes, "ACCOUNT_DIRECTORY", directory)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api_port))
