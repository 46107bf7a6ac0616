import errno
import os
import shutil

import pytest

from predictor import BundleError, load_predictor
from predictor.manifest import BUNDLED_DIRECTORY, GRAPH, LOOKUPS, prepare_directory, read_files, write_files

OLD = {GRAPH: b"old graph", LOOKUPS: b"old lookups"}
NEW = {GRAPH: b"new graph", LOOKUPS: b"new lookups"}


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("manifest.json", None, "cannot read .*manifest.json: No such file"),
        ("manifest.json", b"{", "is damaged"),
        ("manifest.json", b"[]", "is damaged"),
        ("manifest.json", b'{"format_version": 3}', "format version 3; this Headway reads up to 2"),
        (
            "manifest.json",
            b'{"format_version": 1, "sha256": {"trees.onnx": "..", "lookups.npz": 1}}',
            "is damaged",
        ),
        ("*.onnx", None, "cannot read .*onnx"),
        ("*.onnx", b"", "checksum"),
        ("*.npz", b"junk", "checksum"),
    ],
)
def test_a_broken_bundle_is_one_line_that_names_the_cause(tmp_path, pattern, content, cause):
    shutil.copytree(BUNDLED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob(pattern)
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(BundleError, match=rf"\A.*{cause}.*\Z"):
        load_predictor(tmp_path)


@pytest.mark.parametrize("name", [GRAPH, LOOKUPS])
def test_junk_with_a_good_checksum_is_refused_quietly(tmp_path, capfd, name):
    write_files(tmp_path, read_files(BUNDLED_DIRECTORY) | {name: b"junk"})
    with pytest.raises(BundleError, match=r"\Acannot run the model.*\Z"):
        load_predictor(tmp_path)
    assert capfd.readouterr() == ("", "")


def test_a_new_bundle_replaces_the_old_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_files(tmp_path, OLD)
    write_files(tmp_path, NEW)

    assert read_files(tmp_path) == NEW
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("good_writes", range(3))
def test_a_full_disk_leaves_the_old_bundle_whole(tmp_path, monkeypatch, good_writes):
    write_files(tmp_path, OLD)
    room = iter(range(good_writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(BundleError, match="No space left"):
        write_files(tmp_path, NEW)
    assert read_files(tmp_path) == OLD


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(BundleError, match="would be overwritten"):
        prepare_directory(tmp_path)
