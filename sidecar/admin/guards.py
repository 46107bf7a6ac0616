"""Who may use the admin port, and what a browser may do with its answers."""

import hmac

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidecar.config import Settings
from sidecar.http.hosts import HostGuard
from sidecar.http.origin import is_loopback, split_address

_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_BAD_HOST = "this Host is not allowed; add it to allowed_hosts"


class Access:
    def configure(self, settings: Settings) -> None:
        self._settings, self._hosts = settings, HostGuard(settings.allowed_hosts)

    @property
    def needs_token(self) -> bool:
        return bool(self._settings.admin_token)

    async def require(self, request: Request) -> None:
        if refusal := self.refusal(request):
            raise refusal
        if _is_from_another_origin(request):
            raise HTTPException(403, "a page from another origin may not do this")

    async def refuse_rebound_browsers(self, request: Request) -> None:
        """Any scraper may have the metrics, under any Host, but a rebound page may not."""
        if _is_from_a_browser(request) and not self._admits_host(request):
            raise HTTPException(403, _BAD_HOST)

    def may_see_tenants(self, request: Request) -> bool:
        """Whoever needs no token for the API, or has it. A scraper may use any Host."""
        refusal = self.refusal(request)
        return refusal is None or refusal.status_code != 401

    def refusal(self, request: Request) -> HTTPException | None:
        """With a token any Host will do, since a rebound page does not have it."""
        settings = self._settings
        if settings.admin_token:
            given = request.headers.get("authorization", "").encode("latin-1")
            if hmac.compare_digest(given, f"Bearer {settings.admin_token.get_secret_value()}".encode()):
                return None
            return HTTPException(
                401, "send the admin token as a bearer token", {"WWW-Authenticate": "Bearer"}
            )
        if not is_loopback(split_address(settings.admin_listen)[0]):
            return HTTPException(
                401, "the admin port is not on loopback, so its API needs admin_token to be set"
            )
        return None if self._admits_host(request) else HTTPException(403, _BAD_HOST)

    def _admits_host(self, request: Request) -> bool:
        return self._hosts.admits(request.headers.get("host", ""))


def _is_from_a_browser(request: Request) -> bool:
    """The Fetch standard lets a page replace its User-Agent, but not drop Accept-Language."""
    headers = request.headers
    return "accept-language" in headers or headers.get("user-agent", "").startswith("Mozilla/")


def _is_from_another_origin(request: Request) -> bool:
    """Any page can make a browser call loopback, but the browser then says where the page is from."""
    headers = request.headers
    if request.method == "GET" and headers.get("sec-fetch-dest") == "document":  # a link, or the address bar
        return False
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


class BrowserRules:
    """Middleware. Unlike FastAPI's decorator, it puts no task or buffer in a stream's way."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_rules(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        await self._app(scope, receive, send_with_rules)
