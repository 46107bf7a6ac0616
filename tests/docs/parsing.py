"""Has one of our own commands parse its flags, without doing its work."""

import argparse
import contextlib
import importlib.util
import runpy
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import click

from sidecar.cli import main
from tests.docs.pages import CHECKOUT

_FOLDERS = ("DATA/test", "DATA/lengths", "TRACES", "DIR", "BUNDLE")
_FILES = ("runs.json", "FILE", "TRACES/azure_2023_conv.csv.gz", "TRACES/agent_sessions.jsonl.gz")


def parse(command, folder):
    """Raises if the command would refuse them. `folder` gets the paths that it may want to exist."""
    program, *words = shlex.split(command)
    if program == "make":
        subprocess.run(["make", "--dry-run", *words], cwd=CHECKOUT, check=True, stdout=subprocess.DEVNULL)
        return
    for name in _FOLDERS:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        (folder / name).touch()
    module, *arguments = ["sidecar", *words] if program == "headway" else words[1:]
    if program != "headway":
        source = _source_of(module)
        assert "click" in source or "argparse" in source, f"{module} parses no flags, so it would run"

    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_exit(parser, *given):
        parse_args(parser, *given)
        sys.exit(0)

    with (
        contextlib.chdir(folder),
        mock.patch.object(sys, "argv", [module, *arguments]),
        mock.patch.object(click.Context, "invoke"),
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_exit),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # of a module that is imported too
    ):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, f"`{command}` is refused"


def unknown_words(mention):
    """Of a `headway ...` in a sentence, which may leave out values and arguments."""
    _, name, *words = mention.split()
    command = main.get_command(click.Context(main), name)
    if command is None:
        return [] if name in ("--help", "--version") else [name]
    if isinstance(command, click.Group) and words:
        if words[0] not in command.commands:
            return words[:1]
        command = command.commands[words[0]]
    flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
    return [word for word in words if word.startswith("--") and word not in flags]


def _source_of(module):
    spec = importlib.util.find_spec(module)
    assert spec, f"there is no module {module}"
    if spec.submodule_search_locations:
        return _source_of(f"{module}.__main__")
    return Path(spec.origin).read_text()
