"""HTTP/1.1 connections, on both sides. Knows nothing of LLMs."""
