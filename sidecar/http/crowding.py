"""What a server asks of a limit on its connections."""

from typing import TYPE_CHECKING, Protocol

from sidecar.http.messages import RequestHead

if TYPE_CHECKING:
    from sidecar.http.server import ClientConnection


class Crowd(Protocol):
    def arrive(self, connection: "ClientConnection") -> None: ...

    def lets_in(self, connection: "ClientConnection", head: RequestHead) -> bool:
        """Asked for each request. One that is not let in gets 503."""

    def leave(self, connection: "ClientConnection") -> None: ...
