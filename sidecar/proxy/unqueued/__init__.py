"""Requests that do not queue: which backends get them, and how several answers become one."""
