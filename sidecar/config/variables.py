"""Environment variables in a setting's text, as a POSIX shell writes them. No message repeats the text."""

import re
from collections.abc import Mapping

_REFERENCE = re.compile(
    r"""\$(?P<escaped>\$?)\{ (?=[^}]*\})
    (?: (?P<name>\w+) (?: (?P<colon>:?) (?P<operator>[-=?+]) (?P<word>(?:\$\{[^{}]*\}|[^{}])*+) )? \} )?""",
    re.VERBOSE | re.ASCII,
)
# Without brackets, only a variable's usual spelling tells it from a password that begins with $ or %.
_USUAL_NAME = r"(?: [A-Z]+\d? | [A-Z][A-Z\d]*(?:_[A-Z\d]+)+ | [a-z_]*(?:key|token|password) )"
# What a shell, Kubernetes, Windows or a template leaves where it was meant to put a value.
_PLACEHOLDER = re.compile(
    rf"""(?:[A-Za-z\d]+[-_.: ])*  # as in sk-$KEY
    (?: \$\{{ \w[^{{}}]* \}} | \$\( \w[\w ./-]* \) | \$?\{{\{{ [^{{}}]+ \}}\}}
      | \$env:\w+ | \$\{{?{_USUAL_NAME} | %{_USUAL_NAME}% )
    (?:[-_.][A-Za-z\d]+)*""",
    re.VERBOSE,
)


def expand(text: str, environ: Mapping[str, str]) -> str:
    """Raises ValueError. A variable's own value is not expanded again."""
    return _REFERENCE.sub(lambda match: _value_of(match, environ), text)


def refuse_placeholder(secret: str) -> None:
    """Raises ValueError."""
    if _PLACEHOLDER.fullmatch(secret):
        raise ValueError(
            "looks like a variable that was not expanded, which anyone could guess; "
            "give the value itself, or write ${NAME} in the configuration file"
        )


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
