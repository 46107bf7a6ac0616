"""A simulated LLM server, and sample traffic for `headway demo`."""
