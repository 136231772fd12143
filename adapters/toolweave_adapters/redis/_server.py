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
    if not re.fullmatch(r"[\w.:-]+", namespace):
        raise ValueError("a namespace is made of letters, digits and _ . : -")
    return f"{{{namespace}}}:{part}:"


def server_info(connection: Any) -> dict[str, str]:
    connection.send_command("INFO")
    lines = connection.read_response().splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def require_no_eviction(info: Mapping[str, Any]) -> None:
    """The `volatile-` policies take only keys that are idle and about to expire anyway."""
    if int(info.get("maxmemory", 0)) and info["maxmemory_policy"].startswith("allkeys"):
        raise ValueError("this Redis server may evict any key; set `maxmemory-policy noeviction`")


def announce_wait(seconds: float) -> None:
    with suppress(Exception):
        # Asked for as an error's would be, so that a host with no logging set up sees it too.
        if log := logger("toolweave", logging.ERROR):
            cause = "Redis has just started or lost its data, so it grants nothing for one lease."
            log.warning("redis_starting", seconds=round(seconds, 1), cause=cause)


def complain(error: BaseException) -> None:
    with suppress(Exception):  # calls wait on this thread, so a fault in logging must not end it
        if log := logger("toolweave", logging.ERROR):
            log.error("redis_failed", error=mask(as_tool_error(error).message))
