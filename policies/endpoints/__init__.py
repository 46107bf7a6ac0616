"""What is known of a backend: its capacity, loaded models, caches, adapters and when it will be free."""
