"""What the commands other than `serve` do."""
