"""Keeps a serving process small. Both steps affect the whole process, so only `headway serve` takes them."""

import ctypes
import gc
import os
import sys


def limit_blas_threads() -> None:
    """Call it before NumPy is imported, or that starts a thread and a buffer for each core."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def settle() -> None:
    """Call it once everything has started."""
    gc.collect()
    # A request leaves no cycles, so collections find little. At the defaults, a growing queue sets off many.
    gc.set_threshold(10_000, 5, 20)
    gc.freeze()  # a full collection stalls every stream, and need not walk what start-up made
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps what was freed below the top of its heap
