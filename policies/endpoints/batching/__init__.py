"""How much a continuously batching engine is given: enough to fill its batch, and to keep a short queue."""
