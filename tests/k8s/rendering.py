"""The manifests, as real helm and kustomize render them."""

import os
import subprocess
from pathlib import Path

import yaml

from testbed import servers

K8S = Path(__file__).parents[2] / "k8s"


def helm(example, *flags, values=None):
    """The release `llm`, in a namespace named as the example is. `values` go on top of the example's."""
    files = ["-f", K8S / "examples" / f"{example}.yaml", "-f", "-"]
    command = [servers.HELM, "template", "llm", K8S / "chart", "-n", example, *files, *flags]
    return subprocess.run(command, input=yaml.safe_dump(values or {}), capture_output=True, text=True)


def rendered(example, *flags, values=None):
    return _manifests(helm(example, *flags, values=values))


def with_component(manifests, folder):
    """A chart's sidecar pod, stripped to its engine and then given the component's sidecar."""
    deployment = yaml.safe_load(yaml.safe_dump(only("Deployment", manifests)))
    deployment["metadata"]["labels"] = {"headway": "sidecar"}
    pod, engine = pod_of([deployment]), containers_of([deployment])["engine"]
    del engine["lifecycle"], pod["terminationGracePeriodSeconds"]
    pod["containers"] = [engine]
    pod["volumes"] = [each for each in pod["volumes"] if each["name"].startswith("engine-")]
    (folder / "own.yaml").write_text(yaml.safe_dump(deployment))
    overlay = {"resources": ["own.yaml"], "components": [os.path.relpath(K8S / "sidecar", folder)]}
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    return _manifests(subprocess.run([servers.KUSTOMIZE, "build", folder], capture_output=True, text=True))


def only(kind, manifests):
    (found,) = (each for each in manifests if each["kind"] == kind)
    return found


def pod_of(manifests):
    return only("Deployment", manifests)["spec"]["template"]["spec"]


def containers_of(manifests):
    return {each["name"]: each for each in pod_of(manifests)["containers"]}


def _manifests(result):
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))
