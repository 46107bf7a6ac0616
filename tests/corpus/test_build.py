import gzip
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from corpus import build
from corpus.sources import SOURCES


@pytest.fixture
def run(host, monkeypatch):
    chats = [{"user_queries": [f"Draft {n}"], "ai_responses": ["Dear Sam"], "model": "m"} for n in range(40)]
    source = SOURCES["simarena_writing"]
    repo = host.commit({"data/document_creation_annotations_for_benchmarking.json": chats}, source.repository)
    monkeypatch.setitem(SOURCES, "simarena_writing", replace(source, commit=repo.commit))
    monkeypatch.setattr(build, "HOST", host.url)
    monkeypatch.setattr(build, "load_token_counter", lambda: lambda text: len(text.split()))
    return lambda *arguments: CliRunner().invoke(build.main, list(map(str, arguments)))


def written(out, split):
    return (out / split / "simarena_writing.jsonl.gz").read_bytes()


def test_it_fetches_converts_and_splits_by_group(run, tmp_path):
    assert run(tmp_path, "simarena_writing").exit_code == 0
    train, test = (
        [json.loads(line) for line in gzip.decompress(written(tmp_path, split)).splitlines()]
        for split in ("lengths", "test")
    )
    assert [row["output_tokens"] for row in train + test] == [2] * 40
    assert {int(row["group"], 16) % 100 < 15 for row in train} == {False}
    assert {int(row["group"], 16) % 100 < 15 for row in test} == {True}


def test_local_repositories_give_the_same_bytes_with_no_fetch(run, host, tmp_path):
    run(tmp_path / "fetched", "simarena_writing")
    run(tmp_path / "local", "simarena_writing", "--local", host.git_dirs)
    assert written(tmp_path / "local", "lengths") == written(tmp_path / "fetched", "lengths")
    assert not (tmp_path / "local/git").exists()


def test_a_source_that_fails_is_named_and_the_rest_are_built(run, tmp_path):
    result = run(tmp_path, "oasst", "simarena_writing")
    assert result.exit_code == 1
    assert "not built: oasst" in result.output
    assert [path.name for path in (tmp_path / "lengths").iterdir()] == ["simarena_writing.jsonl.gz"]


def test_an_unknown_source_is_refused(run, tmp_path):
    result = run(tmp_path, "wikipedia")
    assert result.exit_code == 2
    assert "wildchat" in result.output


@pytest.mark.parametrize("name", SOURCES)
def test_each_source_is_pinned_and_credited_in_the_manual(name):
    source = SOURCES[name]
    page = (Path(__file__).parents[2] / "docs/corpus.md").read_text()
    line = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
    assert re.fullmatch("[0-9a-f]{40}", source.commit)
    assert [fact for fact in (source.repository, source.credit, source.licence) if fact not in line] == []
