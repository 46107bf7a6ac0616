"""The `ollama` command prints through Headway what it prints directly."""

import hashlib
import re
import subprocess

import pytest

from testbed import servers
from tests.e2e.calls import QUESTION, TIMEOUT_S
from tests.e2e.waiting import eventually

_TERMINAL_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\u2800-\u28ff] ?")  # escapes and spinners
_RELATIVE_TIME = re.compile(r"(?:\d+|About an?|Less than a) \w+ (?:ago|from now)")


@pytest.fixture
def cli(tmp_path):
    def run(server, *arguments, check=True):
        return subprocess.run(
            [servers.OLLAMA, *arguments],
            cwd=tmp_path,
            env=servers.clean_environment() | {"OLLAMA_HOST": server.url, "HOME": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=check,
        )

    return run


def lines_of(output):
    """In sorted order, because Ollama lists models of the same age in any."""
    text = _RELATIVE_TIME.sub("", _TERMINAL_CONTROL.sub("", output))
    return sorted(" ".join(line.split()) for line in text.splitlines())


@pytest.mark.parametrize(
    ("command", "expected"),
    [("list", "smol-b:latest"), ("ps", "smol:latest"), ("show smol", "Q8_0"), ("--version", "version")],
)
def test_a_query_prints_the_same(ollama_pair, cli, command, expected):
    ollama_pair[0].load("smol")
    direct, proxied = (cli(server, *command.split()).stdout for server in ollama_pair)
    assert expected in direct
    assert lines_of(proxied) == lines_of(direct)


def test_an_error_prints_the_same(ollama_pair, cli):
    direct, proxied = (cli(server, "show", "missing", check=False) for server in ollama_pair)
    assert "not found" in direct.stderr
    assert (proxied.returncode, proxied.stderr) == (direct.returncode, direct.stderr)


def test_run_prints_the_same_answer(ollama_pair, cli, tmp_path):
    backend, headway = ollama_pair
    (tmp_path / "Modelfile").write_text("FROM smol\nPARAMETER temperature 0\nPARAMETER num_predict 8\n")
    cli(headway, "create", "greedy")
    # The first answer puts the prompt in the cache for the other two.
    _, direct, proxied = (cli(server, "run", "greedy", QUESTION) for server in (backend, backend, headway))
    assert "Paris" in direct.stdout
    assert proxied.stdout == direct.stdout


def test_create_uploads_a_blob_larger_than_any_queued_body(ollama_pair, cli, tmp_path):
    backend, headway = ollama_pair
    # Another name in its header makes it a file that Ollama has not got.
    weights = (servers.MODELS_DIR / "smol.gguf").read_bytes().replace(b"\0smol", b"\0SMOL", 1)
    assert len(weights) > 64 * 2**20
    blob = backend.folder / "store" / "blobs" / f"sha256-{hashlib.sha256(weights).hexdigest()}"
    assert not blob.exists()
    (tmp_path / "upload.gguf").write_bytes(weights)
    (tmp_path / "Modelfile").write_text("FROM ./upload.gguf\n")

    cli(headway, "create", "proxied")
    assert blob.stat().st_size == len(weights)

    cli(backend, "create", "direct")
    digests = {row.split()[0]: row.split()[1] for row in cli(backend, "list").stdout.splitlines() if row}
    assert digests["proxied:latest"] == digests["direct:latest"]

    cli(headway, "rm", "proxied", "direct")
    assert "proxied" not in cli(backend, "list").stdout
    (tmp_path / "upload.gguf").unlink()  # pytest keeps its last few temporary folders


def test_stop_unloads_the_model(ollama_pair, cli):
    backend, headway = ollama_pair
    backend.load("smol-b")
    assert "smol-b" in cli(backend, "ps").stdout
    cli(headway, "stop", "smol-b")
    eventually(lambda: "smol-b" not in cli(backend, "ps").stdout)
