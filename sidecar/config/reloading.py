"""Loads the configuration again when its file changes, or on SIGHUP. A bad file keeps the old settings."""

import asyncio
import contextlib
import logging
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from sidecar.config.errors import ConfigError
from sidecar.config.settings import Settings

log = logging.getLogger("headway")

_COMMENT = re.compile(rb"#.*")


async def follow(
    file: Path | None, load: Callable[[], Settings], apply: Callable[[Settings], None], poll_s: float = 0.5
) -> None:
    """Runs until cancelled. Comparing contents also sees a symbolic link being swapped, as in a ConfigMap."""
    hangup = asyncio.Event()
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    loaded = previous = _contents(file)
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hangup.wait(), poll_s)
        current = await asyncio.to_thread(_contents, file)
        # Half a file can be valid, and lack the keys; so a change must hold still for one poll.
        if hangup.is_set() or loaded != current == previous:
            hangup.clear()
            loaded = current
            try:
                if file and not _COMMENT.sub(b"", current).strip():
                    raise ConfigError(f"{file} is empty or cannot be read")
                apply(await asyncio.to_thread(load))
            except ConfigError as error:
                log.error(f"keeping the old configuration: {error}")
            except Exception:
                log.exception("keeping the old configuration: reading the new one failed")
            else:
                log.info("configuration reloaded")
        previous = current


def _contents(file: Path | None) -> bytes:
    try:
        return file.read_bytes() if file else b""
    except OSError:
        return b""
