"""The real programs that people point at an LLM server. `make test-clients` installs them.

Each runs in a temporary home, with its update checks and telemetry off, and is told only the server's URL.
"""

from testbed.servers import INSTALL_DIR

NOT_INSTALLED = "needs the real clients: run `make test-clients`"


def are_installed() -> bool:
    return (INSTALL_DIR / "litellm" / ".installed").exists()  # the last that the installer makes
