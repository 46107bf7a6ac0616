"""Pausing and resuming on real Ollama and llama-server, with one slot."""
