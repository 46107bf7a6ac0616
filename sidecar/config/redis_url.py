"""Refuses a Redis URL that cannot work. Redis's client would accept it, and fail at each connection.

No message repeats a value, or any part of the URL that may belong to the password.
"""

import re
import ssl
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, urlsplit

from pydantic import SecretStr

from sidecar.config.variables import refuse_placeholder
from sidecar.text import printable


class _Option(NamedTuple):
    schemes: tuple[str, ...]
    pattern: str = ".+"
    expected: str = "given a value"


_ANY, _TCP, _TLS = ("redis", "rediss", "unix"), ("redis", "rediss"), ("rediss",)
_WHOLE = "[0-9]{1,9}", "a whole number"
_SECONDS = r"(?=.*[1-9])[0-9]*\.?[0-9]+", "a number of seconds above zero"
_BOOLEAN = "(?i:true|false|yes|no|1|0)", "true or false"
_OPTIONS = {
    "db": _Option(_ANY, *_WHOLE),
    "username": _Option(_ANY),
    "password": _Option(_ANY),
    "client_name": _Option(_ANY, "[!-~]+", "ASCII with no spaces"),
    "protocol": _Option(_ANY, "[23]", "2 or 3"),
    "health_check_interval": _Option(_ANY, *_WHOLE),
    "max_connections": _Option(_ANY, "[1-9][0-9]{1,8}", "10 or more"),  # several are in use at once
    "retry_on_timeout": _Option(_ANY, *_BOOLEAN),
    "socket_timeout": _Option(_ANY, *_SECONDS),
    "socket_connect_timeout": _Option(_ANY, *_SECONDS),
    "socket_keepalive": _Option(_TCP, *_BOOLEAN),
    "ssl_cert_reqs": _Option(_TLS, "none|optional|required", "none, optional or required"),
    "ssl_check_hostname": _Option(_TLS, *_BOOLEAN),
    "ssl_ca_certs": _Option(_TLS),
    "ssl_ca_path": _Option(_TLS),
    "ssl_certfile": _Option(_TLS),
    "ssl_keyfile": _Option(_TLS),
    "ssl_password": _Option(_TLS),
}
_FORM = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]"
_ENCODE = "percent-encode any @ / ? # & [ or ] in the password"


def check_redis_url(secret: SecretStr) -> SecretStr:
    url = secret.get_secret_value()
    if not url.startswith(tuple(f"{scheme}://" for scheme in _ANY)):
        raise ValueError(f"its scheme is wrong; it must be {_FORM}, or rediss:// for TLS")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError(f"its host is not valid; write it as {_FORM}, and {_ENCODE}") from None
    try:
        _check_address(parts)
        options = _options_of(parts)
        refuse_placeholder(parts.password or options.get("password", ""))
        _check_tls_files(options)
    except ValueError:
        if "@" in parts.path + parts.query + parts.fragment:  # what seems wrong may be part of the password
            raise ValueError(f"is not valid, and has an @ after its host; {_ENCODE}") from None
        raise
    return secret


def _check_address(parts: SplitResult) -> None:
    if parts.fragment:
        raise ValueError(f"holds a #; {_ENCODE}")
    if parts.scheme == "unix":
        if parts.hostname or not parts.path:
            raise ValueError("must name the socket by its whole path, as unix:///PATH")
        return
    if not re.fullmatch(r"[\w.:%-]*", parts.hostname or ""):  # none is this machine
        raise ValueError(f"must name one host; write it as {_FORM}")
    try:
        has_valid_port = parts.port != 0
    except ValueError:
        has_valid_port = False
    if not has_valid_port:
        raise ValueError("its port must be a number from 1 to 65535")
    if not re.fullmatch("/?[0-9]{0,9}/?", parts.path):
        raise ValueError("its db, after the slash, must be a whole number")


def _options_of(parts: SplitResult) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, value in parse_qsl(parts.query, keep_blank_values=True):
        if name in ("ssl", "tls"):
            raise ValueError(f"remove the option {name}: rediss:// turns TLS on, and redis:// leaves it off")
        if (option := _OPTIONS.get(name)) is None:
            if any(each.endswith("password") for each in options):
                raise ValueError(f"an option after the password is unknown; remove it, or {_ENCODE}")
            known = ", ".join(key for key, each in _OPTIONS.items() if parts.scheme in each.schemes)
            raise ValueError(f"the option {printable(name)} is unknown; the options here are {known}")
        if parts.scheme not in option.schemes:
            raise ValueError(
                f"the option {name} needs {option.schemes[0]}://; change the scheme, or remove it"
            )
        if name in options:
            raise ValueError(f"the option {name} is given twice; keep one")
        if not re.fullmatch(option.pattern, value):
            raise ValueError(f"the option {name} must be {option.expected}")
        options[name] = value
    return options


def _check_tls_files(options: Mapping[str, str]) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if "ssl_ca_certs" in options:
            context.load_verify_locations(options["ssl_ca_certs"])
    except OSError as error:
        raise ValueError(f"the option ssl_ca_certs cannot be loaded: {error.strerror}") from None
    try:
        if "ssl_certfile" in options or "ssl_keyfile" in options:
            password = options.get("ssl_password", "")  # given none, OpenSSL would ask on the terminal
            context.load_cert_chain(options.get("ssl_certfile", ""), options.get("ssl_keyfile"), password)
    except OSError as error:
        raise ValueError(
            f"the options ssl_certfile and ssl_keyfile cannot be loaded: {error.strerror}"
        ) from None
