"""Reads a YAML file into plain values, remembering the line of each."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sidecar.config.errors import ConfigError, dotted
from sidecar.config.fields import Location
from sidecar.config.variables import expand
from sidecar.text import printable

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_MAX_VALUES = 1_000_000  # aliases can multiply a small file


class Document:
    """Scalars stay text, for each setting to read as its type: YAML would make `no` false and `012` ten."""

    def __init__(self, file: Path, environ: Mapping[str, str]) -> None:
        self.file = file
        self._environ = environ
        self._lines: dict[Location, int] = {}
        self._text = ""
        try:
            root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
            self._text = (root.start_mark.buffer or "") if root else ""
            values = self._build(root, ()) if root else None
        except OSError as error:
            raise ConfigError(f"{file}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            raise ConfigError(_syntax_error(file, error)) from None
        except yaml.YAMLError:
            raise ConfigError(f"{file}: holds bytes that are not text; save it as UTF-8") from None
        except RecursionError:
            raise ConfigError(f"{file}: an alias contains itself") from None
        if not isinstance(values, dict | None):
            fault = f"{file}:1: expected `setting: value` lines, with a space after each colon"
            raise ConfigError("\n".join([fault, *self.no_break_spaces()]))
        self.values: dict[str, Any] = values or {}

    def place(self, location: Location) -> str:
        """The setting's own line, or for a missing one the line of what should hold it."""
        known = next(
            (location[:end] for end in range(len(location), 0, -1) if location[:end] in self._lines), ()
        )
        return f"{self.file}:{self._lines.get(known, 1)}: {dotted(location)}"

    def no_break_spaces(self) -> list[str]:
        """For a refused file. Text pasted from a page has them, and the faults that follow hide them."""
        return [
            f"{self.file}:{number}: holds a no-break space, which YAML reads as a letter; type a plain space"
            for number, line in enumerate(self._text.splitlines(), start=1)
            if "\xa0" in line and not line.lstrip(" ").startswith("#")
        ]

    def _build(self, node: yaml.Node, location: Location) -> Any:
        self._lines.setdefault(location, node.start_mark.line + 1)
        if len(self._lines) > _MAX_VALUES:
            raise ConfigError(f"{self.file}: its aliases expand to over {_MAX_VALUES} values")
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*location, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        try:
            return None if node.tag == _NULL else expand(node.value, self._environ)
        except ValueError as error:
            raise ConfigError(printable(f"{self.place(location)}: {error}")) from None

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
            if key.tag == _MERGE and all(isinstance(each, yaml.MappingNode) for each in sources):
                for source in reversed(sources):
                    merged |= self._mapping(source, location)
                continue
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"
            earlier_line, self._lines[*location, name] = (
                self._lines.get((*location, name)),
                key.start_mark.line + 1,
            )
            if name in own:
                raise ConfigError(
                    f"{self.place((*location, name))}: is also set on line {earlier_line}; keep one"
                )
            own[name] = self._build(value, (*location, name))
        return merged | own


def _syntax_error(file: Path, error: yaml.MarkedYAMLError) -> str:
    # What looks like an alias may be a key that begins with a star.
    problem, mark = re.sub(r"(?<=alias) '.*", "", error.problem or ""), error.problem_mark
    if "'\\t'" in problem:
        fix = "indent with spaces, not tabs"
    elif mark and "\xa0" in (mark.buffer or ""):
        fix = "the file holds no-break spaces; replace them with plain ones"
    elif (
        "flow" in (error.context or "")
        or "quoted" in (error.context or "")
        or "alias" in f"{error.context} {problem}"
    ):
        fix, mark = (
            "close every bracket and quote, and put ${VARIABLES} and * in quotes",
            error.context_mark or mark,
        )
    else:
        fix = "check the indentation, and put a value that holds a colon in quotes"
    return f"{file}:{mark.line + 1 if mark else 1}: not valid YAML ({problem}); {fix}"
