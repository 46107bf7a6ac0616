"""How much a continuously batching engine is given: enough to fill its batch, and no queue of its own."""
