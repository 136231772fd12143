"""What the coordinator and the journal both need of a Redis server."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from toolweave.lowlevel import as_tool_error, logger, mask

FAILURES = (redis.RedisError, OSError)


def pool_for(url: str, timeout: float, **options: Any) -> redis.ConnectionPool:
    """Its connections never repeat a command unasked: only the caller knows if that is safe."""
    return redis.ConnectionPool.from_url(
        url,
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), 0),
        decode_responses=True,
        protocol=2,
        **options,
    )


def prefix_for(namespace: str, part: str) -> str:
    """What the names of a namespace's keys start with."""
    if not re.fullmatch(r"[\w.:-]+", namespace):
        raise ValueError("a namespace is made of letters, digits and _ . : -")
    return f"{{{namespace}}}:{part}:"


def server_info(connection: Any) -> dict[str, str]:
    """The fields of `INFO`."""
    connection.send_command("INFO")
    lines = connection.read_response().splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def require_no_eviction(info: Mapping[str, Any]) -> None:
    """Even the `volatile-` policies are unsafe: a quota's window is a key with an expiry."""
    policy = info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction" and info.get("maxmemory") != "0":
        raise ValueError(
            f"this Redis server evicts keys when it is full ({policy}), which would lose quotas, "
            "claims or records; set `maxmemory-policy noeviction`"
        )


def log_long_wait(**facts: Any) -> None:
    """The event that the in-process gate logs for a call that has waited long."""
    with suppress(Exception):
        if log := logger("toolweave", logging.WARNING):
            log.warning("call_waiting", **facts)


def announce_wait(seconds: float) -> None:
    """Log why a new server grants nothing yet."""
    with suppress(Exception):
        # Asked for as an error's would be, so that it shows with no logging set up.
        if log := logger("toolweave", logging.ERROR):
            cause = "Redis has just started or lost its data, so it grants nothing for one lease."
            log.warning("redis_starting", seconds=round(seconds, 1), cause=cause)


def log_failure(error: BaseException) -> None:
    """Log why Redis could not be used."""
    with suppress(Exception):  # calls wait on this thread, so a fault in logging must not end it
        if log := logger("toolweave", logging.ERROR):
            log.error("redis_failed", error=mask(as_tool_error(error).message))
