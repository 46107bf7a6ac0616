"""Keeps a serving process small."""

import ctypes
import gc
import os
import sys

_M_ARENA_MAX = -8  # from glibc's malloc.h


def prepare() -> None:
    """Call it before NumPy is imported or a thread starts. It is for `headway serve` alone."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # else NumPy starts a thread and a buffer a core
    # By default each thread gets a heap of its own, whose free end `release_free_memory` cannot reach.
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


def settle() -> None:
    """Call it once everything has started. It is for `headway serve` alone."""
    gc.collect()
    # A request leaves no cycles, so collections find little. At the defaults, a growing queue sets off many.
    gc.set_threshold(10_000, 5, 20)
    gc.freeze()  # a full collection stalls every stream, and need not walk what start-up made
    release_free_memory()


def release_free_memory() -> None:
    """Call it after rare work that took tens of megabytes, which glibc would keep for good."""
    _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    """Does nothing under another C library."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
