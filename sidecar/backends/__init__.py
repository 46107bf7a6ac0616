"""One file per engine: detection, health, slots and quirks."""
