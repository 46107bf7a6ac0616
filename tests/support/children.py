"""Watches or replaces the Python processes that the code under test starts."""

import contextlib
import os
import shlex
import stat
import sys
from pathlib import Path

import psutil


class Children:
    """Puts a script in the interpreter's place, which notes its process id and becomes the child."""

    def __init__(self, folder, monkeypatch):
        self._python, self._script, self._pids = sys.executable, folder / "python", folder / "pids"
        self._pipes_before = _open_pipes()
        self._pids.touch()
        self.run(None)
        monkeypatch.setattr(sys, "executable", str(self._script))

    def run(self, program):
        """Later children run `program`, with their arguments in `sys.argv[1:]`. None lets them be."""
        command = [self._python, "-c", program] if program else [self._python]
        self._script.write_text(
            f'#!/bin/sh\necho $$ >> {shlex.quote(str(self._pids))}\nexec {shlex.join(command)} "$@"\n'
        )
        self._script.chmod(0o700)

    @property
    def pids(self):
        return list(map(int, self._pids.read_text().split()))

    def are_gone(self):
        """Reaped, and with their pipes closed."""
        return not any(map(psutil.pid_exists, self.pids)) and _open_pipes() <= self._pipes_before


def _open_pipes():
    pipes = set()
    for descriptor in Path("/dev/fd").iterdir():
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO((status := os.fstat(int(descriptor.name))).st_mode):
                pipes.add(status.st_ino)
    return pipes
