"""The Headway program: commands, configuration and all network I/O. Its interface is the command line."""

__all__: list[str] = []
