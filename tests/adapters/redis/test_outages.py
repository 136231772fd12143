"""Redis is absent, frozen, restarted without its data, or wrongly set up."""

import asyncio
import subprocess
import sys
import time

import pytest

from toolweave import Call, Context, Limit, Orchestrator, tool
from toolweave_adapters.redis import RedisCoordinator, RedisJournal

pytestmark = pytest.mark.anyio


class Work:
    def __init__(self):
        self.started, self.cancelled, self.end = [], [], asyncio.Event()

        async def hold(context: Context):
            self.started.append(context.fencing_token)
            try:
                await self.end.wait()
            except asyncio.CancelledError:
                self.cancelled.append(context.fencing_token)
                raise

        async def quick(): ...

        quota = Limit(rate=2, per=600, max_wait=30, name="quota")
        self.tools = [
            tool(hold, writes="k", confirm=False),
            tool(quick, name="write", writes="k", confirm=False),
            tool(quick, name="other", writes="other", confirm=False),
            tool(quick, name="metered", reads=[], limit=quota),
            tool(quick, name="free", reads=[], limit=Limit(rate=100)),
        ]

    def on(self, coordinator, **options):
        orchestrator = Orchestrator(self.tools, coordinator=coordinator, **options)

        async def run(*names, **options):
            results = await orchestrator.run([Call("", name) for name in names], **options)
            self.results = results
            return [result.error and result.error.code for result in results]

        return run

    async def hold(self, run, *then, **options):
        task = asyncio.create_task(run("hold", *then, **options))
        async with asyncio.timeout(20):
            while not self.started:
                await asyncio.sleep(0.005)
        return task


async def test_without_redis_only_the_calls_that_need_it_fail(own_server, join):
    server, work = own_server(), Work()
    server.kill()
    run = work.on(join(server.url, lease=0.5))
    assert await run("write", "metered", "free") == ["unavailable", "unavailable", None]
    error = work.results[0].error
    assert error.retryable and "Redis" in error.message
    server.start()
    assert await run("write", "metered", "free") == [None] * 3


async def test_a_call_that_cannot_renew_is_stopped_and_waiters_are_answered(own_server, join):
    server, work = own_server(), Work()
    one, other = (work.on(join(server.url, lease=1, timeout=timeout)) for timeout in (30, 0.5))
    holder = await work.hold(one)
    waiter = asyncio.create_task(other("write"))
    await asyncio.sleep(0.1)
    server.freeze()
    assert await holder == ["outcome_unknown"] and work.cancelled == work.started
    assert await waiter == await other("write") == ["unavailable"]
    server.thaw()
    assert await one("write") == await other("write") == [None]


@pytest.mark.parametrize("persistent", [False, True])
async def test_leases_tokens_and_windows_outlast_a_restart(own_server, join, persistent):
    server, work = own_server(persistent=persistent), Work()
    spender, holder = work.on(join(server.url)), work.on(join(server.url))
    assert await spender("metered") == [None]
    holding = await work.hold(holder)
    server.restart()

    newcomer = work.on(join(server.url))  # it cannot know that there was an earlier server
    assert await newcomer("metered", "metered") == [None, "rate_limited"]
    assert await newcomer("write", timeout=0.3) == ["timeout"]
    work.end.set()
    assert await holding == await newcomer("hold") == [None]
    assert work.started[0] < work.started[1]


async def test_flushed_scripts_and_cut_connections_cost_a_holder_nothing(own_server, join):
    server, work = own_server(), Work()
    one, other = (work.on(join(server.url, lease=1.5)) for _ in range(2))
    holder = await work.hold(one)
    with server.client() as client:
        client.script_flush()
        assert await other("other") == [None]
        client.client_kill_filter(_type="normal")
        assert await other("other") == [None]
        client.flushall()
    assert await other("other") == [None]
    assert await other("write", timeout=0.2) == ["timeout"]
    work.end.set()
    assert await holder == await other("write") == [None]


async def test_an_uncontended_call_takes_two_commands(own_server, join):
    server = own_server()
    run = Work().on(join(server.url, lease=1))
    await run("write")
    with server.client() as client:
        await asyncio.sleep(0.05)
        before = client.info("commandstats")["cmdstat_evalsha"]["calls"]
        began = time.monotonic()
        for _ in range(20):
            await run("write")
            await asyncio.sleep(0.01)
        after = client.info("commandstats")
    renewals = (time.monotonic() - began) // 0.2  # due only if the machine stalls that long
    assert after["cmdstat_evalsha"]["calls"] - before <= 40 + renewals


async def test_a_run_that_lost_the_journals_lock_starts_no_write(own_server):
    server, work = own_server(), Work()
    stalled = RedisJournal(server.url, lease=600)
    first = await work.hold(work.on(None, journal=stalled), "write", key="k")
    with server.client() as client:
        [batch] = client.keys("*:batch:*")
        client.hset(batch, ".until", 0)
    second = work.on(None, journal=RedisJournal(server.url))
    assert await second("hold", "write", key="k") == ["outcome_unknown", "skipped"]
    work.end.set()
    assert await first == [None, "unavailable"]
    assert any(record["ok"] and record["tool"] == "hold" for record in await stalled.audit())


async def test_without_its_journal_reads_run_and_writes_do_not(own_server):
    server = own_server()
    run = Work().on(None, journal=RedisJournal(server.url))
    assert await run("write") == [None]
    server.restart()
    assert await run("write") == [None]
    server.kill()
    assert await run("free", "write") == [None, "unavailable"]
    with pytest.raises(ConnectionError, match="journal on Redis"):
        await run("write", key="k")


async def test_a_server_that_may_forget_is_refused(own_server, join, caplog):
    server = own_server(persistent=False)
    with pytest.raises(ValueError, match="appendonly yes"):
        await RedisJournal(server.url).load("b")
    assert await RedisJournal(server.url, allow_volatile=True).load("b") == {}
    with server.client() as client:
        client.set("{toolweave}:journal:format", 2)
        with pytest.raises(ValueError, match="format 2; upgrade"):
            await RedisJournal(server.url, allow_volatile=True).load("b")
        client.config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    assert await Work().on(join(server.url))("write") == ["unavailable"]
    assert "noeviction" in caplog.text


async def test_a_server_that_comes_back_without_its_file_is_refused(own_server):
    server, work = own_server(persistent=False), Work()
    with server.client() as client:
        client.config_set("appendonly", "yes")  # which a restart undoes
    run = work.on(None, journal=RedisJournal(server.url))
    work.end.set()
    assert await run("hold", key="k") == [None]
    server.restart()
    for _ in range(2):
        with pytest.raises(ValueError, match="appendonly yes"):
            await run("hold", key="k")
    assert len(work.started) == 1


async def test_a_server_that_is_loading_its_file_is_only_unavailable(own_server):
    server = own_server("--key-load-delay", "100")
    journal = RedisJournal(server.url)
    with server.client() as client, client.pipeline(transaction=False) as pipeline:
        for number in range(5000):
            pipeline.set(number, "")
        pipeline.execute()
    await journal.save("b", {"name": "text"})
    restart, causes = asyncio.create_task(asyncio.to_thread(server.restart)), []
    while not restart.done():
        try:
            await journal.load("b")
        except ConnectionError as error:
            causes.append(str(error))
    assert any("loading" in cause for cause in causes)
    assert await journal.load("b") == {"name": "text"}


async def test_the_wait_for_a_new_server_is_explained(own_server, join, caplog):
    work = Work()
    run = work.on(join(own_server().url, lease=600))
    assert await run("metered") == ["rate_limited"]
    assert "just started" in work.results[0].error.message
    assert await run("write", timeout=0.1) == ["timeout"]
    assert caplog.text.count("redis_starting") == 1


async def test_a_wrong_password_is_logged_without_it(own_server, join, caplog):
    server = own_server()
    with server.client() as client:
        client.config_set("requirepass", "right-one")
    url = f"redis://:%s@127.0.0.1:{server.port}"
    assert await Work().on(join(url % "wrong-one"))("write") == ["unavailable"]
    assert "AuthenticationError" in caplog.text and "wrong-one" not in caplog.text
    assert await Work().on(join(url % "right-one", lease=0.5))("write") == [None]


def test_bad_settings_raise_at_once():
    for kind in (RedisCoordinator, RedisJournal):
        with pytest.raises(ValueError, match="redis://"):
            kind("127.0.0.1:1")
        for options in ({"lease": 0}, {"timeout": float("inf")}, {"namespace": "a}b"}):
            with pytest.raises(ValueError, match=next(iter(options))):
                kind("redis://127.0.0.1:1", **options)


def test_without_the_extra_it_says_what_to_install():
    code = "import sys; sys.modules['redis'] = None; import toolweave_adapters.redis"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "toolweave[redis]" in done.stderr
