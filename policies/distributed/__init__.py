"""How replicas share the same backends."""
