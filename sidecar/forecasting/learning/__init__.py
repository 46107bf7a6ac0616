"""Learning's dealings with the world: the state directory, the child process, and swapping models."""
