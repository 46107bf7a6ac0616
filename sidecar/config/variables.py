"""Environment variables in a setting's text, as a POSIX shell writes them. No message repeats the text."""

import re
from collections.abc import Mapping

_REFERENCE = re.compile(
    r"""\$(?P<escaped>\$?)\{
    (?: (?P<name>\w+) (?: (?P<colon>:?) (?P<operator>[-=?+]) (?P<word>(?:\$\{[^{}]*\}|[^{}])*+) )? \} )?""",
    re.VERBOSE | re.ASCII,
)
# What a shell, Kubernetes, Windows or a template leaves where it was meant to put a value.
_PLACEHOLDER = re.compile(
    r"\$\{|\$\(.+\)|\{\{.+\}\}|^%\w+%$|^\$[A-Za-z_][\w:]*$|(?<![A-Za-z0-9$])\$[A-Z_][A-Z0-9_]+\b"
)


def expand(text: str, environ: Mapping[str, str]) -> str:
    """Raises ValueError. A variable's own value is not expanded again."""
    return _REFERENCE.sub(lambda match: _value_of(match, environ), text)


def holds_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def _value_of(reference: re.Match[str], environ: Mapping[str, str]) -> str:
    if reference["escaped"]:
        return reference[0][1:]
    name, operator, word = reference.group("name", "operator", "word")
    if name is None:
        raise ValueError(
            "holds a ${ that cannot be expanded; write ${NAME}, ${NAME:-default} or ${NAME:?message}, "
            "or $${ for the text itself"
        )
    is_set = name in environ if operator and not reference["colon"] else bool(environ.get(name))
    if operator == "+":
        return expand(word, environ) if is_set else ""
    if is_set:
        return environ[name]
    if operator in ("-", "="):
        return expand(word, environ)
    state = "empty" if name in environ else "not set"
    raise ValueError(f"the environment variable {name} is {state}" + (f" ({word})" if word else ""))
