"""What holds for both kinds of process, and the pool that only `Workers` has."""

import asyncio
import functools
import os
import signal
import subprocess
import sys

import anyio
import pytest

from support import sandbox_tools as tools
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.sandbox import Sandbox, Workers

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module", params=["Sandbox", "Workers"])
def runner(request, program, tmp_path_factory):
    if request.param == "Sandbox":
        program("bwrap")
        yield Sandbox(write=tmp_path_factory.getbasetemp())
    else:
        yield (workers := Workers(2))
        workers.close()


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


async def test_arguments_arrive_typed_and_the_result_returns_as_json(run, runner):
    [result] = await run(tools.extend, runner, {"stay": {"arrives": "2027-01-31", "nights": 2}})
    assert result.value == {"arrives": "2027-02-01", "nights": 3}


async def test_media_comes_back(run, runner):
    [result] = await run(tools.chart, runner, {})
    assert [(each.data, each.name) for each in result.media] == [(b"\x89PNG\xff", "sales.png")]


async def test_failures_read_as_they_would_in_the_host(run, runner):
    calls = [{"how": "tool_error"}, {"how": "connection"}]
    there, here = await run(tools.fail, runner, *calls), await run(tools.fail, None, *calls)
    assert [each.error for each in there] == [each.error for each in here]
    assert there[1].error.retryable
    assert "hunter22" not in there[1].error.message


async def test_a_crash_or_an_unfit_result_fails_that_call_only(run, runner):
    calls = [{"how": "exit"}, {"how": "object"}, {"how": "large"}]
    crashed, unfit, large = await run(tools.fail, runner, *calls)
    assert "exited with status 3" in crashed.error.message
    assert "no JSON form" in unfit.error.message
    assert large.error.code == "too_large"
    assert (await run(tools.pid, runner, {}))[0].ok


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_scope_leaves_no_process(runner, backend, tmp_path, orphan_lives):
    async def main():
        assert await runner.wrap(tools.backend)() == backend
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(runner.wrap(tools.daemonise), folder=str(tmp_path)))
            await until((tmp_path / "ready").exists)
            assert orphan_lives()
            group.cancel_scope.cancel()
        assert not orphan_lives()

    anyio.run(main, backend=backend)


async def test_a_task_cancelled_again_and_again_leaves_no_process(runner, tmp_path, orphan_lives):
    task = asyncio.create_task(runner.wrap(tools.daemonise)(folder=str(tmp_path)))
    await until((tmp_path / "ready").exists)
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    assert not orphan_lives()


async def test_a_timeout_kills_the_whole_tree(run, runner, tmp_path, orphan_lives):
    for timeout in (1, 4, 16):  # longer only if a busy machine had not started the orphan yet
        [result] = await run(tools.daemonise, runner, {"folder": str(tmp_path)}, timeout=timeout)
        if (tmp_path / "ready").exists():
            break
    assert result.error.code == "timeout"
    assert not orphan_lives()


async def test_a_cancellation_at_any_point_of_the_start_returns(runner):
    spin = runner.wrap(tools.spin)
    for milliseconds in range(0, 30, 2):
        with anyio.move_on_after(milliseconds / 1000) as scope:
            await spin()
        assert scope.cancelled_caught


def test_what_a_fresh_process_cannot_find_is_refused(runner):
    def local() -> None: ...

    @functools.wraps(tools.read)
    def checked(path: str) -> str:
        raise PermissionError

    for fn, reason in [
        (local, "defined inside a function"),
        (tools.Stay(arrives="2027-01-01", nights=1).model_dump, "an object's state"),
        (functools.partial(tools.read, "a.txt"), "an object's state"),
        (checked, "is another function"),
    ]:
        with pytest.raises(ValueError, match=reason):
            runner.wrap(fn)


async def test_workers_run_together_up_to_their_number_and_are_reused(run, tmp_path):
    workers = Workers(2)
    calls = [{"folder": str(tmp_path), "name": a, "other": b} for a, b in ("ab", "ba", "ca", "da")]
    pids = {each.value for each in await run(tools.meet, workers, *calls)}
    assert len(pids - {None, os.getpid()}) == len(pids) == 2
    workers.close()
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_a_worker_that_died_while_idle_is_replaced(run):
    workers = Workers(1)
    [first] = await run(tools.pid, workers, {})
    os.kill(first.value, signal.SIGKILL)
    os.waitid(os.P_PID, first.value, os.WEXITED | os.WNOWAIT)
    [second] = await run(tools.pid, workers, {})
    assert second.ok
    assert second.value != first.value


def test_the_tool_is_still_an_ordinary_function():
    assert tool(tools.pid, reads=[], sandbox=Workers())() == os.getpid()


async def test_a_write_whose_process_died_may_have_happened(runner):
    crash = tool(tools.fail, writes="k", confirm=False, sandbox=runner)
    [result] = await Orchestrator([crash]).run([Call("a", "fail", {"how": "exit"})])
    assert result.error.code == "outcome_unknown"


async def test_unusual_values_cross(run, runner):
    kinds = ["numpy", "lazy", "async", "half", "keys"]
    results = await run(tools.unusual, runner, *({"kind": kind} for kind in kinds))
    texts = ["[0,1]", '{"rows":[1]}', "[1]", '["a\ufffd"]', '{"2027-01-02":"Infinity"}']
    assert [result.json for result in results] == texts


def test_a_forked_child_has_its_own_workers_and_keeps_none_of_its_parents_alive():
    script = """
import os, sys
from support import sandbox_tools as tools
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.sandbox import Workers
workers = Workers(1)
orchestrator = Orchestrator([tool(tools.pid, reads=[], sandbox=workers)])
def worker():
    return orchestrator.run_sync([Call("a", "pid")])[0].value
first = worker()
if not os.fork():
    print(worker() != first, flush=True)
    workers.close()
    sys.exit()
os.wait()
print(worker() == first, flush=True)
if not os.fork():
    import time
    from toolweave_adapters.sandbox._process import parent_and_session
    deadline = time.monotonic() + 30
    while parent_and_session(first) and time.monotonic() < deadline:
        time.sleep(0.01)
    print(parent_and_session(first) is None, flush=True)
os._exit(0)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert done.stdout.split() == [b"True"] * 3, done.stderr
