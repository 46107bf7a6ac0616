"""One function for each source, from its repository to its answers."""
