"""A bundle on disk: `manifest.json` and the ONNX file that it names."""

import hashlib
import json
import os
import re
import tempfile
from pathlib import Path

FORMAT_VERSION = 1  # covers the features, the graph's inputs and outputs, and the manifest
BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"

_MANIFEST = "manifest.json"
_SHA256 = re.compile("[0-9a-f]{64}")


class BundleError(Exception):
    """A bundle cannot be read or written. The message is one line."""


def read_graph(directory: Path) -> bytes:
    """The serialised ONNX graph, once its version and checksum have been checked."""
    digest = _read_digest(directory)
    path = _graph_path(directory, digest)
    graph = _read(path)
    if hashlib.sha256(graph).hexdigest() != digest:
        raise BundleError(f"{path} is damaged: its checksum differs from the manifest's")
    return graph


def prepare_directory(directory: Path) -> None:
    """Makes it, and refuses one whose manifest.json belongs to something else. Call it before long work."""
    manifest = directory / _MANIFEST
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        if manifest.exists() and b'"format_version"' not in manifest.read_bytes():
            raise BundleError(f"{manifest} is not a Headway model manifest, and would be overwritten")
    except OSError as error:
        raise BundleError(f"cannot write a model to {directory}: {error.strerror}") from error


def write_graph(directory: Path, graph: bytes) -> None:
    """Replaces the directory's bundle atomically: a crash or a full disk leaves the old one whole."""
    digest = hashlib.sha256(graph).hexdigest()
    manifest = json.dumps({"format_version": FORMAT_VERSION, "sha256": digest}, indent=2) + "\n"
    try:
        old_digest = _read_digest(directory)
    except BundleError:
        old_digest = digest
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _replace(_graph_path(directory, digest), graph)
        _replace(directory / _MANIFEST, manifest.encode())
        if old_digest != digest:
            _graph_path(directory, old_digest).unlink(missing_ok=True)
    except OSError as error:
        raise BundleError(f"cannot write a model to {directory}: {error.strerror}") from error


def _graph_path(directory: Path, digest: str) -> Path:
    return directory / f"model-{digest[:12]}.onnx"


def _read_digest(directory: Path) -> str:
    path = directory / _MANIFEST
    try:
        manifest = json.loads(_read(path))
        version, digest = manifest["format_version"], manifest.get("sha256")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BundleError(f"{path} is not a Headway model manifest") from error
    if version != FORMAT_VERSION:
        raise BundleError(f"{path} has format version {version!r:.20}; this Headway reads {FORMAT_VERSION}")
    if not isinstance(digest, str) or not _SHA256.fullmatch(digest):
        raise BundleError(f"{path} is damaged: it has no valid sha256")
    return digest


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from error


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
