"""What is known of a backend: its capacity, loaded models, caches and adapters."""
