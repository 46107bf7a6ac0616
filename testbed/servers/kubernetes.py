"""A real Kubernetes API server as a context manager. It has no kubelet and no controller, so no pod runs."""

import contextlib
import secrets
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx
import trustme

from testbed.servers.installation import ETCD, KUBE_APISERVER
from testbed.servers.ports import free_port
from testbed.servers.process import Server


class _Etcd(Server):
    def _command(self) -> list[str]:
        peer_url = f"http://127.0.0.1:{free_port()}"
        return [
            *(str(ETCD), "--data-dir=data", "--heartbeat-interval=10", "--election-timeout=100"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
            f"--initial-cluster=default={peer_url}",
        ]

    def _ready_url(self) -> str:
        return f"{self.url}/health"


class KubeApiServer(Server):
    """With RBAC and its own etcd, which outlives `kill` and `start`. `admin` is a client with every right."""

    def __init__(self, *flags: str) -> None:
        super().__init__()
        self.url = f"https://127.0.0.1:{self.port}"
        self.admin_token = secrets.token_hex()
        self._flags = flags
        self._companions = contextlib.ExitStack()

    @property
    def ca_file(self) -> Path:
        return self.folder / "ca.crt"

    def client(self, token: str) -> httpx.Client:
        return httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.ca_file),
            trust_env=False,
            timeout=30,
        )

    def submit(self, manifest: Mapping[str, Any], namespace: str = "default") -> httpx.Response:
        """Asks it to create an object, and to refuse any field that it does not know."""
        version = manifest["apiVersion"]
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        resources = self.admin.get(root).raise_for_status().json()["resources"]
        resource = next(r for r in resources if r["kind"] == manifest["kind"] and "/" not in r["name"])
        scope = f"/namespaces/{namespace}" if resource["namespaced"] else ""
        path = f"{root}{scope}/{resource['name']}"
        return self.admin.post(path, json=manifest, params={"fieldValidation": "Strict"})

    def create(self, manifest: Mapping[str, Any], namespace: str = "default") -> Any:
        """The object as it was stored."""
        response = self.submit(manifest, namespace)
        if not response.is_success:
            raise RuntimeError(f"the API server refused a {manifest['kind']}: {response.text}")
        return response.json()

    def create_namespace(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        """With the `default` service account, which a controller would add."""
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}, name)

    def token_of(self, service_account: str, namespace: str = "default") -> str:
        """What a pod that runs as this account would find mounted."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        return str(self.admin.post(path, json={"spec": {}}).raise_for_status().json()["status"]["token"])

    def __exit__(self, *_: object) -> None:
        self.kill()  # a polite stop waits for open watches
        self._companions.close()
        super().__exit__()

    def _prepare_folder(self) -> None:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(self.folder / "server.crt")
        certificate.private_key_pem.write_to_path(self.folder / "server.key")
        (self.folder / "tokens.csv").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        self._etcd = self._companions.enter_context(_Etcd())
        self.admin = self._companions.enter_context(self.client(self.admin_token))

    def _command(self) -> list[str]:
        return [
            *(str(KUBE_APISERVER), f"--etcd-servers={self._etcd.url}", "--cert-dir=."),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self.port}"),
            *("--tls-cert-file=server.crt", "--tls-private-key-file=server.key"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-key-file=server.key", "--service-account-signing-key-file=server.key"),
            *(f"--service-account-issuer={self.url}", "--service-cluster-ip-range=10.96.0.0/16"),
            "--endpoint-reconciler-type=none",  # it refuses to advertise a loopback address
            *self._flags,
        ]

    def _is_ready(self, client: httpx.Client) -> bool:
        return self.admin.get("/readyz").is_success
