"""The real programs that people point at an LLM server. `make test-clients` installs them.

Each runs in a temporary home, with its update checks and telemetry off, and is told only the server's URL.
"""
