"""A bundle on disk: `manifest.json`, and the files whose checksums it lists."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

FORMAT_VERSION = 2  # covers the features, the manifest and each file's layout; 2 only added counts
BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
GRAPH, LOOKUPS = "trees.onnx", "lookups.npz"

_MANIFEST = "manifest.json"
_SHA256 = re.compile("[0-9a-f]{64}")


class BundleError(Exception):
    """A bundle cannot be read or written. The message is one line."""


def read_files(directory: Path) -> dict[str, bytes]:
    """GRAPH and LOOKUPS, once the version and their checksums have been checked."""
    files = {}
    for name, digest in _read_digests(directory).items():
        path = _path(directory, name, digest)
        files[name] = _read(path)
        if hashlib.sha256(files[name]).hexdigest() != digest:
            raise BundleError(f"{path} is damaged: its checksum differs from the manifest's")
    return files


def prepare_directory(directory: Path) -> None:
    """Makes it, and refuses one that cannot take a bundle. Call it before long work."""
    manifest = directory / _MANIFEST
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        if manifest.exists() and b'"format_version"' not in manifest.read_bytes():
            raise BundleError(f"{manifest} is not a Headway model manifest, and would be overwritten")
    except OSError as error:
        raise BundleError(f"cannot write a model to {directory}: {error.strerror}") from error


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replaces the directory's bundle atomically: a crash or a full disk leaves the old one whole.

    Files are named by their checksums, so the new ones stand beside the old until the manifest changes.
    """
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = json.dumps({"format_version": FORMAT_VERSION, "sha256": digests}, indent=2) + "\n"
    try:
        old_digests = _read_digests(directory)
    except BundleError:
        old_digests = {}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            _replace(_path(directory, name, digests[name]), content)
        _replace(directory / _MANIFEST, manifest.encode())
        for name, digest in old_digests.items() - digests.items():
            _path(directory, name, digest).unlink(missing_ok=True)
    except OSError as error:
        raise BundleError(f"cannot write a model to {directory}: {error.strerror}") from error


def _path(directory: Path, name: str, digest: str) -> Path:
    return directory / f"{digest[:12]}-{name}"


def _read_digests(directory: Path) -> dict[str, str]:
    path = directory / _MANIFEST
    try:
        manifest = json.loads(_read(path))
        if (version := manifest["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise BundleError(
                f"{path} has format version {version!r:.20}; this Headway reads up to {FORMAT_VERSION}"
            )
        digests = {name: manifest["sha256"][name] for name in (GRAPH, LOOKUPS)}
        if not all(map(_SHA256.fullmatch, digests.values())):
            raise ValueError("not a checksum")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BundleError(f"{path} is damaged, or is not a Headway model manifest") from error
    return digests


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
