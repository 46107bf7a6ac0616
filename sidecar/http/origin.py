"""Addresses: where a server is, and where we listen."""

import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import quote, urlsplit


@dataclass(frozen=True, slots=True)
class Origin:
    host: str
    port: int
    tls: bool
    prefix: str  # a path that goes before every request's

    @classmethod
    def parse(cls, url: str) -> "Origin":
        """Raises ValueError, with a message that never repeats the URL: it may hold a password."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            port = parts.port
        except ValueError:
            raise ValueError("the URL's host or port is not valid; write it as http://HOST:PORT") from None
        if parts.scheme not in ("http", "https"):
            raise ValueError(f"the URL must start with http:// or https://, not {parts.scheme}://")
        if not parts.hostname or any(char.isspace() for char in parts.hostname) or port == 0:
            raise ValueError("the URL has no valid host and port; write it as http://HOST:PORT")
        if parts.username is not None or parts.query or parts.fragment:
            raise ValueError("the URL must hold no user name, password, query or fragment")
        tls = parts.scheme == "https"
        host = parts.hostname.encode("idna").decode()
        return cls(host, port or (443 if tls else 80), tls, quote(parts.path.rstrip("/"), safe="/%"))

    @property
    def authority(self) -> str:
        authority = join_address(self.host, self.port)
        return authority.removesuffix(":443" if self.tls else ":80")

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.prefix}"


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or not host or not (port.isascii() and port.isdigit()) or int(port) > 65535 or "/" in host:
        raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:11435")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own_address(ip: str) -> bool:
    """Only an address of this machine can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((ip, 0))
    except OSError:
        return False
    return True


def listen_on(address: str) -> socket.socket:
    """Raises OSError."""
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    # Accepted sockets inherit this. uvloop sets it itself, but asyncio's own loop does not.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
