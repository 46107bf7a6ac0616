"""Every request holds a socket, and a process is usually allowed only 256 or 1,024 of them."""

import contextlib
import sys

_MACOS_MAX_FILES = 10_240  # it calls its hard limit infinite, and refuses a soft one to match


def allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = max(soft_limit, _MACOS_MAX_FILES) if hard_limit == resource.RLIM_INFINITY else hard_limit
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
