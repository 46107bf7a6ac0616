import shutil
import subprocess
from dataclasses import replace

import pytest

from corpus.repository import File, SourceError, Store


def fetched(repo, host, tmp_path):
    return replace(repo, store=Store(f"{tmp_path}/cache/{{name}}", host.url))


def test_a_fetch_brings_the_pinned_version_of_only_the_files_that_are_read(host, tmp_path):
    pinned = host.commit({"data/a b.txt": "old", "data/deep/c.txt": "c", "unread.txt": "large"})
    host.commit({"data/a b.txt": "new"})
    files = fetched(pinned, host, tmp_path).files("data/*.txt")
    assert [(file.path, file.text()) for file in files] == [("data/a b.txt", "old"), ("data/deep/c.txt", "c")]
    listing = [
        "git",
        "--git-dir",
        tmp_path / "cache/source",
        "cat-file",
        "--batch-all-objects",
        "--batch-check",
    ]
    assert subprocess.check_output(listing, text=True).count(" blob ") == 2


def test_two_commits_share_a_cache_that_then_needs_no_host(host, tmp_path):
    first, second = host.commit({"a": "1"}), host.commit({"a": "2"})
    repo = fetched(first, host, tmp_path)
    assert [repo.file("a").text(), repo.at(second.commit).file("a").text()] == ["1", "2"]
    shutil.rmtree(host.root)
    assert [repo.file("a").text(), repo.at(second.commit).file("a").text()] == ["1", "2"]


def test_an_unknown_commit_is_named(host, tmp_path):
    repo = fetched(host.commit({"a": "1"}), host, tmp_path).at("f" * 40)
    with pytest.raises(SourceError, match=f"commit {'f' * 40} of some/source"):
        repo.file("a")


def test_every_pattern_must_match(host):
    with pytest.raises(SourceError, match=r"has no file b\*"):
        list(host.commit({"a": "1"}).files("a", "b*"))


def test_missing_content_is_an_error_unless_it_may_be_skipped(host, caplog):
    repo = host.commit({"here": "1", "in_lfs": "version https://git-lfs.github.com/spec/v1\n", "lost": "2"})
    blob = host.git(repo.name, "rev-parse", "HEAD:lost")
    (host.root / repo.name / ".git/objects" / blob[:2] / blob[2:]).unlink()
    for path in ("in_lfs", "lost"):
        with pytest.raises(SourceError, match=f"lacks the content of {path}"):
            repo.file(path)
    lenient = replace(repo, store=Store(host.git_dirs, skip_missing=True))
    assert [file.path for file in lenient.files("*")] == ["here"]
    assert "skipped lost" in caplog.text


def test_a_line_separator_in_a_string_does_not_end_its_line():
    assert File("a.jsonl", '"one\u2028two"\n\n3\n'.encode()).jsonl() == ["one\u2028two", 3]
