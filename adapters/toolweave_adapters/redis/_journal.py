"""A journal on Redis.

| Key | Holds |
|---|---|
| `format` | The version of this layout |
| `batch:ID` | A hash of the batch's entries, and of `.owner`, `.until` and `.paused` |
| `saved` | Batch ids, by when each was last saved |
| `audit` | A stream of records |

A batch's lock is a lease. Its owner may outlive it, so each save checks that nobody has taken the
batch over: a run that has lost its lock records no intent, and so starts no write.
"""

import math
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any

import anyio
import redis

from toolweave import Journal
from toolweave.lowlevel import (
    IOThread,
    Record,
    read_record,
    require_positive,
    result_of,
    time_of,
    with_prompts,
)

from ._server import (
    FAILURES,
    log_failure,
    pool_for,
    prefix_for,
    require_no_eviction,
    server_info,
)

Command = Sequence[Any]

_VERSION = "1"
_PAGE = 500

# Every script's KEYS are a batch, `saved` and `audit`. Its ARGV begin with the batch's id, the
# owner or "", and the caller's time.
_HEAD = """
local batch, saved, audit = unpack(KEYS)
local id, owner, time = ARGV[1], ARGV[2], ARGV[3]
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function number(field) return tonumber(redis.call('HGET', batch, field)) or 0 end
local owns = redis.call('HGET', batch, '.owner') == owner
"""
_LOCK = """
if not owns and number('.until') > now then return 0 end
redis.call('HSET', batch, '.owner', owner, '.until', now + ARGV[4])
redis.call('ZADD', saved, 'NX', time, id)
return 1
"""
_RENEW = "if owns then redis.call('HSET', batch, '.until', now + ARGV[4]) end"
_UNLOCK = """
if owns then redis.call('HDEL', batch, '.owner', '.until') end
if redis.call('EXISTS', batch) == 0 then redis.call('ZREM', saved, id) end
"""
_SAVE = """
if owner ~= '' and not owns then return redis.error_reply('the lock on the batch was lost') end
local paused, last_entry = ARGV[4], 5 + 2 * ARGV[5]
for i = 6, last_entry, 2 do redis.call('HSET', batch, ARGV[i], ARGV[i + 1]) end
if last_entry > 5 or (paused ~= '' and redis.call('EXISTS', batch) == 1) then
  redis.call('ZADD', saved, time, id)
  if tonumber(paused) == 0 then
    redis.call('HDEL', batch, '.paused')
  elseif paused ~= '' then
    redis.call('HSET', batch, '.paused', paused)
  end
end
for i = last_entry + 1, #ARGV do redis.call('XADD', audit, '*', 'record', ARGV[i]) end
"""
_PRUNE = """
local old = (tonumber(redis.call('ZSCORE', saved, id)) or math.huge) < tonumber(ARGV[4])
if not old or number('.until') > now or number('.paused') > tonumber(time) then return 0 end
redis.call('DEL', batch)
return redis.call('ZREM', saved, id)
"""
_PAUSED_UNTIL = """
local times = {}
for i, batch in ipairs(KEYS) do
  local holds = (redis.call('HGET', batch, ARGV[1]) or '') ~= ''
  times[i] = holds and redis.call('HGET', batch, '.paused') or '0'
end
return times
"""


class RedisJournal(Journal):
    """A durable journal that processes on many machines can share. It connects on first use.

    Example:
        orchestrator = Orchestrator(tools, journal=RedisJournal("redis://localhost:6379"))

    Its keys are under `{NAMESPACE}:journal:`, where `format` gives the layout's version, which is
    1. A batch's lock is a lease: if a process is frozen or cut off for longer and another takes the
    batch over, the first starts no more writes.

    Args:
        url: `redis://`, `rediss://` or `unix://`, of a single primary.
        namespace: Journals with different ones share nothing.
        lease: Seconds after which a dead process's batch can be taken up by another.
        timeout: Seconds to wait for Redis to connect or reply.
        allow_volatile: Accept a server without an append-only file. A restart of such a server
            forgets keys, whose writes can then run again.
    """

    durable = True

    def __init__(
        self,
        url: str,
        *,
        namespace: str = "toolweave",
        lease: float = 10.0,
        timeout: float = 5.0,
        allow_volatile: bool = False,
    ) -> None:
        require_positive(lease=lease, timeout=timeout)
        if math.inf in (lease, timeout):
            raise ValueError("lease and timeout must be finite")
        self._prefix = prefix_for(namespace, "journal")
        check = partial(_check, f"{self._prefix}format", allow_volatile)
        self._client = redis.Redis.from_pool(pool_for(url, timeout, redis_connect_func=check))
        self._lease = lease
        self._reachable = False
        self._renewed = 0.0
        self._processes: dict[int, tuple[IOThread[Command], dict[str, str]]] = {}

    async def lock(self, batch_id: str) -> None:
        owner, owners = os.urandom(16).hex(), self._own()[1]
        take, pause = self._script(_LOCK, batch_id, owner, self._lease), 0.002
        try:
            # It is renewed only once it is held: a waiter's loop may be closed under it.
            while (
                batch_id in owners
                or not await self._do(take)
                or owners.setdefault(batch_id, owner) is not owner
            ):
                await anyio.sleep(pause)
                pause = min(2 * pause, 0.1)
        except BaseException:
            self._own()[0].submit(self._script(_UNLOCK, batch_id, owner))
            raise

    async def unlock(self, batch_id: str) -> None:
        if owner := self._own()[1].pop(batch_id, None):
            await self._do(self._script(_UNLOCK, batch_id, owner))

    async def load(self, batch_id: str) -> dict[str, str]:
        fields = await self._do(["HGETALL", f"{self._prefix}batch:{batch_id}"])
        return {name: text for name, text in fields.items() if not name.startswith(".")}

    async def save(
        self,
        batch_id: str,
        entries: Mapping[str, str],
        records: Sequence[str] = (),
        paused_until: float | None = None,
    ) -> None:
        owner = self._own()[1].get(batch_id, "")
        paused = "" if paused_until is None else paused_until
        arguments = paused, len(entries), *chain.from_iterable(entries.items()), *records
        await self._do(self._script(_SAVE, batch_id, owner, *arguments))

    def records(self, since: float = 0.0, until: float = math.inf) -> AsyncIterator[Record]:
        return with_prompts(self._read, since, until)

    async def paused(self) -> Sequence[str]:
        return await self._paused_until(time.time(), math.inf, ".paused")

    async def expired(self, holding: str) -> Sequence[str]:
        return await self._paused_until(0, time.time(), holding)

    async def _paused_until(self, after: float, until: float, holding: str) -> list[str]:
        # Format 1 has no index of paused batches, so every batch is looked at, a page at a time.
        paused: dict[str, float] = {}
        cursor = 0
        while True:
            cursor, page = await self._do(["ZSCAN", f"{self._prefix}saved", cursor, "COUNT", _PAGE])
            if page:
                keys = [f"{self._prefix}batch:{id}" for id, _ in page]
                times = await self._do(["EVAL", _PAUSED_UNTIL, len(keys), *keys, holding])
                rows = zip(page, map(float, times), strict=True)
                paused.update(row for row, end in rows if after < end <= until)
            if not cursor:
                return sorted(paused, key=lambda id: float(paused[id]))

    async def _read(self, since: float, until: float) -> AsyncIterator[Record]:
        async for page in self._pages():
            for text in page.values():
                if since <= time_of(text) < until:
                    yield read_record(text)

    async def prune(self, before: float) -> tuple[int, int]:
        batches = records = kept = 0
        old = ["ZRANGEBYSCORE", f"{self._prefix}saved", "-inf", f"({before}", "LIMIT"]
        while ids := await self._do([*old, kept, _PAGE]):
            futures = [self._own()[0].submit(self._script(_PRUNE, id, "", before)) for id in ids]
            gone = sum([await result_of(future) for future in futures])
            batches, kept = batches + gone, kept + len(ids) - gone
        async for page in self._pages():
            if ids := [id for id, text in page.items() if time_of(text) < before]:
                records += await self._do(["XDEL", f"{self._prefix}audit", *ids])
        return batches, records

    def close(self) -> None:
        """Disconnect. The next use connects again."""
        self._client.connection_pool.disconnect(inuse_connections=False)

    async def _pages(self) -> AsyncIterator[dict[str, str]]:
        after = "-"
        while rows := await self._do(
            ["XRANGE", f"{self._prefix}audit", after, "+", "COUNT", _PAGE]
        ):
            yield {id: fields["record"] for id, fields in rows}
            after = f"({rows[-1][0]}"

    def _own(self) -> tuple[IOThread[Command], dict[str, str]]:
        """This process's thread, and its locks. A forked child inherits neither."""
        if os.getpid() not in self._processes:
            thread = IOThread(self._serve, self._rest, self._lease / 5)
            self._processes.setdefault(os.getpid(), (thread, {}))
        return self._processes[os.getpid()]

    def _script(self, body: str, batch_id: str, owner: str, *arguments: Any) -> Command:
        keys = (self._prefix + name for name in (f"batch:{batch_id}", "saved", "audit"))
        return ["EVAL", _HEAD + body, 3, *keys, batch_id, owner, time.time(), *arguments]

    async def _do(self, command: Command) -> Any:
        return await result_of(self._own()[0].submit(command))

    def _serve(self, tasks: list[tuple[Command, Future[Any]]]) -> None:
        replies: list[Any]
        try:
            pipeline: Any = self._client.pipeline(transaction=False)
            for command, _ in tasks:
                pipeline.execute_command(*command)
            if time.monotonic() >= self._renewed + self._lease / 5:
                self._renewed = time.monotonic()
                for id, owner in list(self._own()[1].items()):
                    pipeline.execute_command(*self._script(_RENEW, id, owner, self._lease))
            replies = pipeline.execute(raise_on_error=False)
            self._reachable = True
        except Exception as error:
            if self._reachable and isinstance(error, FAILURES):
                log_failure(error)
            self._reachable, replies = False, [error] * len(tasks)
        for (_, future), reply in zip(tasks, replies, strict=False):
            if isinstance(reply, redis.ReadOnlyError):  # it is a replica now
                self.close()
            if isinstance(reply, redis.RedisError):
                future.set_exception(ConnectionError(f"the journal on Redis failed: {reply}"))
            elif isinstance(reply, Exception):
                future.set_exception(reply)
            else:
                future.set_result(reply)

    def _rest(self) -> bool:
        if self._own()[1]:
            self._serve([])
            return False
        return True


def _check(format_key: str, allow_volatile: bool, connection: Any) -> None:
    """Runs for each new connection, since a server may come back with other settings."""
    try:
        connection.on_connect()
        # First, because it fails while the server loads its file, when INFO says that it has none.
        connection.send_command("GET", format_key)
        version = connection.read_response()
        info = server_info(connection)
        require_no_eviction(info)
        if info.get("aof_enabled") != "1" and not allow_volatile:
            raise ValueError(
                "this Redis server would forget the journal when it restarts; "
                "set `appendonly yes` in its configuration file, or pass allow_volatile=True"
            )
        if version is None:
            connection.send_command("SET", format_key, _VERSION, "NX", "GET")
            version = connection.read_response()
        if version not in (None, _VERSION):
            raise ValueError(f"the journal on Redis is in format {version}; upgrade toolweave")
    except BaseException:
        connection.disconnect()  # or the next command would use it unchecked
        raise
