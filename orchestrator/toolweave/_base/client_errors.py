"""What another library's exception says of a request: may it be tried again, and did it arrive?

Exceptions are matched by name, so that no client is imported. The rules are those of each client's
own retry code: the standard library, httpx, requests, urllib3, aiohttp, botocore, gRPC, redis,
SQLAlchemy, and the SDKs of OpenAI, Anthropic and Google.
"""

import errno
import math
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple


class Verdict(NamedTuple):
    """How a request failed.

    Attributes:
        transient: The same request may succeed later.
        outcome_unknown: It may have been carried out, although no reply says so.
        retry_after: The seconds that the server asked for.
    """

    transient: bool = False
    outcome_unknown: bool = False
    retry_after: float | None = None


_PERMANENT, _TRANSIENT, _NO_REPLY = Verdict(), Verdict(True), Verdict(True, True)

# An exception's own class decides before its bases. A name that libraries use in different senses
# has its package in front.
_BY_CLASS = {
    # The request was never sent.
    **dict.fromkeys(
        (
            *("ConnectionRefusedError", "ConnectError", "NewConnectionError"),
            *("ClientConnectorError", "EndpointConnectionError", "ProxyConnectionError"),
            *("requests.RetryError", "urllib3.ResponseError", "urllib3.EmptyPoolError"),
            *("redis.BusyLoadingError", "redis.MaxConnectionsError", "builtins.ConnectionError"),
        ),
        _TRANSIENT,
    ),
    # It timed out, or its reply was lost or cut short.
    **dict.fromkeys(
        (
            *("TimeoutError", "TimeoutException", "Timeout", "TimeoutExpired", "APITimeoutError"),
            *("ConnectionResetError", "ConnectionAbortedError", "BrokenPipeError", "SSLEOFError"),
            *("IncompleteRead", "IncompleteReadError", "BadStatusLine", "NetworkError"),
            *("RemoteProtocolError", "urllib3.ProtocolError", "ChunkedEncodingError"),
            *("ClientConnectionError", "ClientPayloadError", "HTTPClientError"),
        ),
        _NO_REPLY,
    ),
    # The process that did the work died.
    **dict.fromkeys(("BrokenProcessPool", "BrokenWorkerProcess"), Verdict(False, True)),
    **dict.fromkeys(("SSLCertVerificationError", "redis.AuthenticationError"), _PERMANENT),
}
# These wrap the exception that says more. Without one, a lost reply cannot be ruled out.
_WRAPPERS = {"ConnectionError", "APIConnectionError", "MaxRetryError", "URLError"}

_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_NEVER_IMPLEMENTED = (501, 505)
_GATEWAY_GAVE_UP = (502, 504, 520, 524)  # the last two are Cloudflare's
# From botocore/retries/standard.py. AWS sends most of these with status 400.
_AWS_TRANSIENT = frozenset(
    {"Throttling", "ThrottlingException", "ThrottledException", "RequestThrottledException"}
    | {"TooManyRequestsException", "ProvisionedThroughputExceededException", "SlowDown"}
    | {"TransactionInProgressException", "RequestLimitExceeded", "BandwidthLimitExceeded"}
    | {"LimitExceededException", "RequestThrottled", "EC2ThrottledException"}
    | {"PriorRequestNotComplete", "RequestTimeout", "RequestTimeoutException"}
)
_GRPC = {"UNAVAILABLE": _NO_REPLY, "DEADLINE_EXCEEDED": _NO_REPLY, "RESOURCE_EXHAUSTED": _TRANSIENT}


def judge(exception: BaseException) -> Verdict:
    """What `exception` says of the request that raised it."""
    if isinstance(exception, BaseExceptionGroup):
        each = [judge(inner) for inner in exception.exceptions]
        return Verdict(all(one.transient for one in each), any(one.outcome_unknown for one in each))
    # These read attributes of a stranger's object, and any of them may raise.
    with suppress(Exception):
        fallback, wrapped_by_client = _PERMANENT, True
        for link in _chain(exception):
            if (verdict := _verdict_on(link)) is not None:
                # A program that raises its own error has given up, but the reply is still lost.
                return verdict if wrapped_by_client else Verdict(False, verdict.outcome_unknown)
            if wrapped_by_client and fallback is _PERMANENT:
                names = _WRAPPERS.intersection(_names(link))
                wrapped_by_client = bool(names)
                fallback = _NO_REPLY if names - {"URLError"} else _PERMANENT
        return fallback
    return _PERMANENT


def retry_after_seconds(text: str) -> float | None:
    """The seconds that a `Retry-After` header asks for. It holds a number or an HTTP date."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return max(0.0, float(text)) if math.isfinite(float(text)) else None
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    return None


def _chain(exception: BaseException) -> Iterator[BaseException]:
    """The exception, and then each that it stands for."""
    link: Any = exception
    for _ in range(10):
        yield link
        inner = [getattr(link, "reason", None), link.__cause__]
        if _WRAPPERS.intersection(_names(link)):
            inner += [*link.args, link.__context__]
        if (link := next((one for one in inner if isinstance(one, BaseException)), None)) is None:
            return


def _names(exception: BaseException) -> Iterator[str]:
    for kind in type(exception).__mro__:
        yield f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        yield kind.__name__


def _verdict_on(exception: Any) -> Verdict | None:
    names = list(_names(exception))
    if (verdict := _http_verdict(exception, names)) is not None:
        return verdict
    if "grpc.RpcError" in names:
        unsent = any(words in exception.details() for words in ("failed to connect", "resolving"))
        return _TRANSIENT if unsent else _GRPC.get(exception.code().name, _PERMANENT)
    if "sqlalchemy.DBAPIError" in names and exception.connection_invalidated:
        return _NO_REPLY
    if isinstance(exception, socket.gaierror):
        return Verdict(exception.errno == socket.EAI_AGAIN)
    if isinstance(exception, OSError) and exception.errno in _UNREACHABLE:
        return _TRANSIENT
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def _http_verdict(exception: Any, names: list[str]) -> Verdict | None:
    status, headers, code = _http_reply(exception)
    if status is None or not 400 <= status <= 599:
        return None
    retry_after = _delay(exception, headers)
    if code == "insufficient_quota":  # OpenAI's 429 for an account that has run out of money
        transient = False
    elif (said := headers.get("x-should-retry")) in ("true", "false"):
        transient = said == "true"
    elif "APIStatusError" in names:  # the SDKs of OpenAI and Anthropic
        transient = status in (408, 409, 429) or status >= 500
    else:
        transient = (
            status in (408, 429)
            or (status >= 500 and status not in _NEVER_IMPLEMENTED)
            or (status in (403, 413) and retry_after is not None)  # GitHub's and others' throttling
            or code in _AWS_TRANSIENT
        )
    return Verdict(transient, status in _GATEWAY_GAVE_UP, retry_after if transient else None)


def _http_reply(exception: Any) -> tuple[int | None, Mapping[str, str], str | None]:
    """The status, the headers in lower case, and the service's own error code."""
    response = getattr(exception, "response", None)
    if isinstance(response, dict):  # botocore
        facts, error = response.get("ResponseMetadata", {}), response.get("Error", {})
        return facts.get("HTTPStatusCode"), facts.get("HTTPHeaders", {}), error.get("Code")
    for holder in (response, exception):
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status <= 599:
                headers = getattr(holder, "headers", None) or {}
                code = vars(exception).get("code")
                return status, {key.lower(): value for key, value in headers.items()}, str(code)
    return None, {}, None


def _delay(exception: Any, headers: Mapping[str, str]) -> float | None:
    if (milliseconds := retry_after_seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    if "retry-after" in headers:
        return retry_after_seconds(str(headers["retry-after"]))
    with suppress(AttributeError, LookupError, TypeError):  # Google's RetryInfo, in the body
        for detail in exception.details["error"]["details"]:
            if "retryDelay" in detail:
                return retry_after_seconds(detail["retryDelay"].removesuffix("s"))
    return None
