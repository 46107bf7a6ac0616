"""Which backends exist and how they are: discovery, health and draining."""
