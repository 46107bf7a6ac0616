import json
import subprocess

import pytest

from corpus.repository import Repository, Store


class Host:
    """Stands in for GitHub, in a folder."""

    def __init__(self, root):
        self.root = root
        self.url = root.as_uri()
        self.git_dirs = f"{root}/{{owner}}/{{name}}/.git"

    def git(self, name, *arguments):
        command = ["git", "-C", self.root / name, "-c", "user.name=A", "-c", "user.email=a@example.com"]
        return subprocess.check_output([*command, *arguments], text=True).strip()

    def commit(self, files, name="some/source"):
        """A `.jsonl` file is given as a list, and any other as bytes, text or a value for JSON."""
        for path, content in files.items():
            if isinstance(content, list) and path.endswith(".jsonl"):
                content = "".join(json.dumps(line) + "\n" for line in content)
            if not isinstance(content, str | bytes):
                content = json.dumps(content)
            target = self.root / name / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.encode() if isinstance(content, str) else content)
        self.git(name, "init", "--quiet")
        self.git(name, "config", "uploadpack.allowFilter", "true")
        self.git(name, "add", ".")
        self.git(name, "commit", "--quiet", "--message", "Add files")
        return Repository(Store(self.git_dirs), name, self.git(name, "rev-parse", "HEAD"))


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    return Host(tmp_path / "host")
