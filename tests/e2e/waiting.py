import time

import pytest


def eventually(check, timeout_s=30):
    """The first true value of `check()`. The limit is generous, since it is reached only on failure."""
    deadline = time.monotonic() + timeout_s
    while not (value := check()):
        if time.monotonic() > deadline:
            pytest.fail(f"still not so after {timeout_s} s")
        time.sleep(0.05)
    return value
