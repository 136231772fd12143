"""Runs a server over standard input and output, or over streamable HTTP."""

import hmac
import ipaddress
import socket
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import anyio
import uvicorn
from mcp.server import Server
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend
from mcp.server.auth.provider import AccessToken
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import ListenHandler
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.middleware.authentication import AuthenticationMiddleware

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_LEAST_TOKEN_LENGTH = 16
_MAX_REQUEST_BYTES = 32 * 2**20  # room for the largest arguments that an orchestrator takes
_SHUTDOWN_SECONDS = 5


async def serve_stdio(server: Server[Any]) -> None:
    """Serve on standard input and output until the host closes them.

    Args:
        server: What `create_server` gave.
    """
    async with stdio_server() as (read, write):
        # What a tool prints would otherwise sit in a buffer, and reach the host on exit.
        with redirect_stdout(sys.stderr):
            await server.run(read, write, server.create_initialization_options())


async def serve_http(
    server: Server[Any],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve streamable HTTP at `/mcp` until cancelled or sent a signal. It needs asyncio.

    A request from a web page of another machine is refused, by its `Origin`.

    Args:
        server: What `create_server` gave.
        host: The address to listen on. Any but a loopback address needs a `token`.
        port: The port to listen on, or 0 for any free one.
        token: What each request must send as `Authorization: Bearer TOKEN`.
        on_ready: Given the server's URL once it accepts connections.

    Raises:
        ValueError: `host` needs a token, or the token is too short.
        OSError: The address cannot be listened on.
    """
    app = http_app(server, host=host, token=token)
    config = uvicorn.Config(
        app, log_level="warning", log_config=None, timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    # uvicorn would bind it too, but ends the process if it cannot.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family, backlog=config.backlog) as listener:
        # Connections inherit this. Without it, each streamed answer waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if on_ready is not None:
            on_ready(f"http://{_in_url(host)}:{listener.getsockname()[1]}/mcp")
        web = _WebServer(config, server)
        try:
            await web.serve([listener])
        except anyio.get_cancelled_exc_class():
            # uvicorn stops its connections only on a signal, and they would go on being served.
            if web.started:
                config.timeout_graceful_shutdown = 0
                with anyio.CancelScope(shield=True):
                    await web.shutdown([listener])
            raise


def http_app(server: Server[Any], *, host: str, token: str | None) -> Starlette:
    """The ASGI application for `serve_http`."""
    if token is None and not _is_loopback(host):
        raise ValueError(f"other machines could reach {host!r}, so serving there needs a token")
    if token is not None and len(token) < _LEAST_TOKEN_LENGTH:
        raise ValueError(f"the token must have at least {_LEAST_TOKEN_LENGTH} characters")
    names = [*_LOOPBACK_NAMES, _in_url(host)] if _is_loopback(host) else _LOOPBACK_NAMES
    hosts = [name + port for name in names for port in ("", ":*")]
    security = TransportSecuritySettings(
        # Checking `Host` stops a page that points its own name at this machine. So does a token,
        # and then the server may be known by any name.
        validate_host=token is None,
        allowed_hosts=hosts,
        allowed_origins=[f"{scheme}://{one}" for scheme in ("http", "https") for one in hosts],
    )
    verifier = None if token is None else _OneToken(token)
    app = server.streamable_http_app(
        transport_security=security,
        token_verifier=verifier,
        max_request_body_size=_MAX_REQUEST_BYTES,
    )
    if verifier is not None:
        app.add_middleware(AuthenticationMiddleware, backend=BearerAuthBackend(verifier))
    return app


class _WebServer(uvicorn.Server):
    """Ends hosts' subscriptions when it stops. uvicorn would wait for them as for any request."""

    def __init__(self, config: uvicorn.Config, server: Server[Any]) -> None:
        super().__init__(config)
        self._listening = server.get_request_handler("subscriptions/listen")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._listening and isinstance(self._listening.handler, ListenHandler):
            self._listening.handler.close()
        await super().shutdown(sockets)


class _OneToken:
    """The SDK's `TokenVerifier`, for a single shared secret."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def verify_token(self, token: str) -> AccessToken | None:
        if not hmac.compare_digest(token.encode(), self._token):
            return None
        return AccessToken(token=token, client_id="MCP host", scopes=[])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
