"""Sends a request, and turns the reply into a tool's value or its error."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from toolweave import Media, ToolError
from toolweave.lowlevel import MASK, as_tool_error, mask

from ._operations import is_json
from ._requests import add_cookies, cookies_of, is_below

if TYPE_CHECKING:
    import httpx

READS = frozenset({"GET", "HEAD", "OPTIONS"})

_MAX_REDIRECTS = 5
_MAX_ERROR_SIZE = 64_000
_TEXT = re.compile(r"text/|$|.*[/+-](xml|yaml|ndjson|jsonl|javascript|urlencoded)$")
_CREDENTIAL = re.compile("auth|key|token|secret|password|session", re.IGNORECASE)


def send(
    client: "httpx.Client", request: "httpx.Request", max_size: int, key_names: Collection[str]
) -> Any:
    """The value of the reply to `request`. `key_names` name credentials, in lower case."""
    exchange = _Exchange(client, request, max_size, key_names)
    while True:
        with exchange.reporting_errors():
            reply = client.send(exchange.request, stream=True, follow_redirects=False)
            with closing(reply):
                if not exchange.follows(reply):
                    for chunk in reply.iter_bytes():
                        if not exchange.takes(reply, chunk):
                            break
                    return exchange.value(reply)


async def send_async(
    client: "httpx.AsyncClient", request: "httpx.Request", max_size: int, key_names: Collection[str]
) -> Any:
    """`send`, on an async client."""
    exchange = _Exchange(client, request, max_size, key_names)
    while True:
        with exchange.reporting_errors():
            reply = await client.send(exchange.request, stream=True, follow_redirects=False)
            chunks: Any = reply.aiter_bytes()
            async with aclosing(reply), aclosing(chunks):
                if not exchange.follows(reply):
                    async for chunk in chunks:
                        if not exchange.takes(reply, chunk):
                            break
                    return exchange.value(reply)


@dataclass
class _StatusError(Exception):
    """In the form in which `as_tool_error` knows any client's HTTP errors."""

    response: "httpx.Response"


class _Exchange:
    """One call's request, its redirects and its reply. It does no I/O, so both clients share it."""

    def __init__(
        self,
        client: "httpx.Client | httpx.AsyncClient",
        request: "httpx.Request",
        max_size: int,
        key_names: Collection[str],
    ) -> None:
        self.request = request
        self._base = client.base_url
        self._key_names = key_names
        # A redirect keeps only the cookies in the client's jar.
        in_jar = set(client.cookies)
        self._cookies = {n: value for n, value in cookies_of(request).items() if n not in in_jar}
        self._max_size = max_size
        self._writes = request.method not in READS
        self._accepted = False  # by a 303, which only says where the outcome can be read
        self._redirects = 0
        self._body = bytearray()

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """After a 303, the client's errors are about the GET, and say nothing of the write."""
        try:
            yield
        except Exception as error:
            if isinstance(error, ToolError) or not self._accepted:
                raise
            raise self._failure(mask(as_tool_error(error).message)) from error

    def follows(self, reply: "httpx.Response") -> bool:
        """Whether the reply is a redirect to follow. `request` is then the next one."""
        if (following := reply.next_request) is None:
            return False
        self._redirects += 1
        self._accepted |= self._writes and reply.status_code == 303
        if not is_below(following.url, self._base):
            cause = "which is outside the API"
        elif self._redirects > _MAX_REDIRECTS:
            cause = f"after {_MAX_REDIRECTS} redirects"
        elif following.method != self.request.method and reply.status_code != 303:
            cause = "where it would be repeated as a GET"
        else:
            add_cookies(following, self._cookies)
            self.request = following
            return True
        # The query may hold a signature, with which anyone could fetch what is there.
        place = following.url.copy_with(query=None, fragment=None, userinfo=b"")
        raise self._failure(
            f"{_status(reply)} to {place}, {cause}. The redirect was not followed.",
            outcome_unknown=reply.status_code in (301, 302),
        )

    def takes(self, reply: "httpx.Response", chunk: bytes) -> bool:
        """Adds to the body, and says whether more of it is wanted."""
        self._body += chunk
        if not reply.is_success:
            return len(self._body) < _MAX_ERROR_SIZE
        if len(self._body) > self._max_size:
            self._accepted = self._writes
            raise self._failure(f"The reply is over {self._max_size:,} bytes.", code="too_large")
        return True

    def value(self, reply: "httpx.Response") -> Any:
        if reply.is_error or (not reply.is_success and reply.status_code != 304):
            known = as_tool_error(_StatusError(reply))
            text = self._without_credentials(self._text(reply))[:_MAX_ERROR_SIZE].strip()
            raise self._failure(
                f"{_status(reply)}: {text}" if text else f"{_status(reply)}.",
                retryable=known.retryable,
                retry_after=known.retry_after,
                outcome_unknown=known.outcome_unknown,
            )
        if not self._body:
            return {"location": place} if (place := reply.headers.get("location")) else None
        media_type = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
        if is_json(media_type):
            with suppress(ValueError, RecursionError):  # the model can still read it as text
                return json.loads(self._body)
        elif not _TEXT.match(media_type):
            return Media(bytes(self._body), media_type)
        return self._text(reply)

    def _text(self, reply: "httpx.Response") -> str:
        return self._body.decode(reply.encoding or "utf-8", "replace")

    def _without_credentials(self, text: str) -> str:
        """Servers quote a key that they refuse, or the whole address."""
        sent = (*self.request.headers.items(), *self.request.url.params.multi_items())
        keys = [key for n, key in sent if _CREDENTIAL.search(n) or n.lower() in self._key_names]
        for value in (*keys, *cookies_of(self.request).values()):
            for secret in (value, value.rpartition(" ")[2]):  # also without "Bearer"
                if len(secret) >= 8:
                    text = text.replace(secret, MASK).replace(quote(secret, safe=""), MASK)
        return text

    def _failure(self, message: str, *, code: str = "tool_error", **facts: Any) -> ToolError:
        if self._accepted:  # so it must not be sent again, by a retry or by the model
            message = f"The request succeeded, but its reply cannot be given. {message}"
            return ToolError(message, code=code, suggestion="Do not repeat the call.")
        return ToolError(message, code=code, **facts)


def _status(reply: "httpx.Response") -> str:
    return f"HTTP {reply.status_code} {reply.reason_phrase}".strip()
