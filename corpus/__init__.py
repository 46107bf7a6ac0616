"""Rebuilds the bundled model's training data from its public sources."""
