"""Token authentication and origin checks. Any web page and any local account can send requests to a local port."""

import ipaddress
import secrets
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from framer.utils.errors import FramerError, format_error
from framer.utils.files import write_atomically

DEFAULT_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
COOKIE_MAX_AGE = 400 * 24 * 3600  # seconds; the maximum that browsers allow
TOKEN_BYTES = 24


@dataclass
class Credentials:
    """The secrets that grant access to a studio.

    Attributes:
        token: The persistent token, which is part of the printed URL and the value of the session cookie.
        shared: Whether the server listens on an interface other than loopback.
        one_time_token: A token that is valid for one request, or None.
    """

    token: str
    shared: bool = False
    one_time_token: str | None = None

    @classmethod
    def load_or_create(cls, root: Path, shared: bool) -> "Credentials":
        """Read the token stored in `root`, creating it on first use.

        Shared mode has a separate token, so that a token given to other users never opens the owner's projects.
        """
        token_file = root / (".shared-token" if shared else ".token")
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(root / ".token.lock"):
                has_token = token_file.exists() and token_file.read_text().strip()
                if not has_token:
                    with write_atomically(token_file) as temp_file:
                        temp_file.touch(mode=0o600)
                        temp_file.write_text(generate_token())
            return cls(token_file.read_text().strip(), shared)
        except OSError as error:
            raise FramerError(
                f"cannot write to the projects directory {root} ({format_error(error)}): "
                "pass a writable directory as --projects"
            ) from error

    def issue_one_time_token(self) -> str:
        """Create a token for the browser's command line, which other local accounts can read."""
        self.one_time_token = generate_token()
        return self.one_time_token

    def verify_token(self, token: str | None) -> bool:
        """Return whether `token` is valid. A match with the one-time token invalidates that token."""
        if _matches_secret(token, self.one_time_token):
            self.one_time_token = None
            return True
        return _matches_secret(token, self.token)


def generate_token() -> str:
    return secrets.token_urlsafe(TOKEN_BYTES)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def set_persistent_cookie(response: Response, name: str, value: str) -> None:
    response.set_cookie(name, value, max_age=COOKIE_MAX_AGE, httponly=True, samesite="lax")


class AuthMiddleware:
    """ASGI middleware that rejects unauthenticated and cross-site requests, and adds `DEFAULT_HEADERS`.

    Unless the studio is shared, the Host header must name a loopback address, which prevents DNS rebinding.
    """

    def __init__(self, app: ASGIApp, credentials: Credentials) -> None:
        self.app = app
        self.credentials = credentials

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            response = self._intercept_request(Request(scope)) if scope["type"] == "http" else None
        except ValueError:
            response = _make_forbidden_response(scope, "the Host header is malformed; expected host or host:port")
        handler = response or self.app
        await handler(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return a rejection or the login redirect, or None to pass the request on to the application."""
        host = request.headers.get("host")
        if not self.credentials.shared and not (is_loopback(request.url.hostname) and request.url.netloc == host):
            return _make_forbidden_response(request.scope, "the Host header must be localhost or a loopback address")

        has_valid_origin = request.headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        is_cross_site = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
        # A link on another site may open the page itself, but nothing else.
        if not has_valid_origin or (is_cross_site and request.url.path != "/"):
            return _make_forbidden_response(request.scope, "cross-origin requests are not allowed")

        # Cookies are not isolated by port, and one machine may run several studios.
        cookie_name = f"framer-token-{request.url.port}"
        if self.credentials.verify_token(request.query_params.get("token")):
            response = RedirectResponse("/")  # This removes the token from the address bar.
            set_persistent_cookie(response, cookie_name, self.credentials.token)
            return response
        if not _matches_secret(request.cookies.get(cookie_name), self.credentials.token):
            message = "the access token is missing or invalid: open the full URL that `framer studio` printed"
            return _make_forbidden_response(request.scope, message)
        return None


def _matches_secret(candidate: str | None, secret: str | None) -> bool:
    """Compare in constant time. An empty or missing value never matches."""
    return bool(candidate and secret and secrets.compare_digest(candidate.encode(), secret.encode()))


def _make_forbidden_response(scope: Scope, message: str) -> Response:
    if scope["path"] == "/":  # The browser displays this response directly.
        return PlainTextResponse(f"Framer studio: {message}.", HTTPStatus.FORBIDDEN)
    return JSONResponse({"error": message}, HTTPStatus.FORBIDDEN)
