"""Gives two real engines equal processors, although each core's speed drifts by itself.

Sharing one core would not do: the time that one engine left idle would speed up the other, and hide the loss.
"""

import contextlib
import itertools
import os
from collections.abc import Collection
from concurrent.futures import Future, wait
from typing import Any

import psutil

from testbed import servers

_TURN_S = 0.2


def swap_until(runs: Collection[Future[Any]], one: servers.Server, other: servers.Server) -> None:
    """Each engine has a core to itself, and they change places five times a second until the runs end."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    directions = itertools.cycle((1, 1, -1, -1))
    while wait(runs, _TURN_S).not_done:
        cores.reverse()
        # They share a core between the two moves, to the gain of whichever moved first.
        moves = list(zip([_threads(one), _threads(other)], cores, strict=True))
        for threads, core in moves[:: next(directions)]:
            for thread in threads:
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, [core])


def _threads(engine: servers.Server) -> list[int]:
    """Ollama's runners come and go."""
    threads = []
    for process in engine.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            threads += [thread.id for thread in process.threads()]
    return threads
