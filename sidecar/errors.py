"""How a command fails: one line that names the cause."""

import click


class BadInput(click.ClickException):
    """Bad usage, configuration or input. Other failures raise `click.ClickException`, which exits 1."""

    exit_code = 2
