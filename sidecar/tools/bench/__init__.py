"""Replay a workload against an LLM endpoint, and compare runs."""
