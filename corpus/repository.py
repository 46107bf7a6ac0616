"""Reads the files of a git repository at one commit. Nothing is checked out, so nothing in it can run."""

import csv
import io
import json
import logging
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

log = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs"


class SourceError(Exception):
    """A source cannot be fetched, or lacks something that its converter needs."""


@dataclass(frozen=True)
class File:
    path: str
    data: bytes

    @property
    def stem(self) -> str:
        return Path(self.path).stem

    def text(self) -> str:
        return self.data.decode("utf-8-sig")

    def lines(self) -> list[str]:
        # `splitlines` would also break at separators that JSON strings may hold, such as U+2028.
        return self.text().removesuffix("\n").split("\n")

    def json(self) -> Any:
        return json.loads(self.data)

    def jsonl(self) -> list[Any]:
        return [json.loads(line) for line in self.lines() if line.strip()]

    def csv(self) -> list[dict[str, str]]:
        csv.field_size_limit(max(len(self.data), csv.field_size_limit()))
        return list(csv.DictReader(io.StringIO(self.text(), newline="")))


@dataclass(frozen=True)
class Store:
    """Where repositories are. With a `host`, they are caches that get what is read."""

    git_dirs: str  # a path, in which {owner} and {name} are filled in
    host: str | None = None
    skip_missing: bool = False


@dataclass(frozen=True)
class Repository:
    store: Store
    name: str  # with its owner's, as in "python/cpython"
    commit: str

    def at(self, commit: str, name: str | None = None) -> Self:
        return replace(self, commit=commit, name=name or self.name)

    def file(self, path: str) -> File:
        for file in self.files(path):
            return file
        raise SourceError(f"{self.name} lacks the content of {path}")

    def files(self, *patterns: str) -> Iterator[File]:
        """In the order of their paths. A `*` matches across folders too."""
        tree = self._tree()
        for pattern in patterns:
            if not any(fnmatchcase(path, pattern) for path in tree):
                raise SourceError(f"{self.name} has no file {pattern} at {self.commit}")
        blobs = {path: blob for path, blob in tree.items() if any(fnmatchcase(path, p) for p in patterns)}
        missing = self._missing() & set(blobs.values())
        if missing and self.store.host:
            self._fetch(*missing)
            missing.clear()
        for path, blob in blobs.items():
            data = None if blob in missing else self._git("cat-file", "blob", blob)
            if data is not None and not data.startswith(_LFS_POINTER):
                yield File(path, data)
            elif self.store.skip_missing:
                log.warning("skipped %s, whose content is missing", path)
            else:
                raise SourceError(f"{self.name} lacks the content of {path}")

    @property
    def _git_dir(self) -> Path:
        owner, _, name = self.name.partition("/")
        return Path(self.store.git_dirs.replace("{owner}", owner).replace("{name}", name))

    def _tree(self) -> dict[str, str]:
        """Each path's blob."""
        if self.store.host:
            self._fetch_commit()
        entries = self._git("ls-tree", "-r", "-z", "--format=%(objectname) %(path)", self.commit)
        return {path: blob for blob, _, path in (e.partition(" ") for e in entries.decode().split("\0") if e)}

    def _missing(self) -> set[str]:
        objects = self._git("rev-list", "--objects", "--missing=print", f"{self.commit}^{{tree}}").decode()
        return {line[1:] for line in objects.split("\n") if line.startswith("?")}

    def _fetch_commit(self) -> None:
        ref = f"refs/pins/{self.commit}"
        self._git_dir.mkdir(parents=True, exist_ok=True)
        self._git("init", "--quiet", "--bare")
        self._git("config", "remote.origin.url", f"{self.store.host}/{self.name}")
        if not self._git("for-each-ref", ref):
            self._fetch(f"{self.commit}:{ref}", options=("--depth=1",))

    def _fetch(self, *objects: str, options: tuple[str, ...] = ()) -> None:
        # The filter leaves out every blob that is not named. With negotiation, a server could take
        # our having the commit for our having its blobs.
        fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", "--quiet", "--no-tags")
        self._git(*fetch, *options, "--filter=blob:none", "--stdin", "origin", stdin="\n".join(objects))

    def _git(self, *arguments: str, stdin: str = "") -> bytes:
        command = ["git", "--git-dir", str(self._git_dir), *arguments]
        done = subprocess.run(command, input=stdin.encode(), capture_output=True)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()
            raise SourceError(f"git cannot read commit {self.commit} of {self.name}: {cause}")
        return done.stdout
