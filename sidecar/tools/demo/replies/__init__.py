"""One file for each API, giving an answer the shape that the real server gives it."""
