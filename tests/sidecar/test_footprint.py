"""What a serving process frees goes back to the system."""

import platform
import subprocess
import sys

import pytest

# As a retraining does: a thread makes large buffers, some below one that stays. Prints how many are resident.
PROGRAM = """
import threading
import psutil
from sidecar import footprint

BUFFER_BYTES = 8_000_000
kept = []

def work():
    buffers = [b"x" * BUFFER_BYTES for _ in range(5)]
    kept.append(buffers[2])

footprint.prepare()
bytes(3 * BUFFER_BYTES)  # once it has freed one so large, glibc takes smaller ones from its heaps
before = psutil.Process().memory_info().rss
thread = threading.Thread(target=work)
thread.start()
thread.join()
footprint.release_free_memory()
print(round((psutil.Process().memory_info().rss - before) / BUFFER_BYTES))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps freed memory")
def test_buffers_that_a_thread_has_freed_do_not_stay_resident():
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM])) == 1
