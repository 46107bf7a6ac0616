"""The tables of one simulated engine, in docs/results.md."""
