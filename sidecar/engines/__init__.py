"""One class for each kind of server: detection, health, slots and quirks."""
