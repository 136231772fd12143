"""Child processes for tests of journals and coordinators, and the tools that they run."""

import asyncio
import multiprocessing
import os
import random
import signal
from pathlib import Path

from toolweave import Call, Context, Orchestrator, tool

# Children are forked from a server that has the imports and no threads, so each starts in
# milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["toolweave._journal.sqlite", "toolweave_adapters.redis", "pytest", "docstring_parser"]
)


class Child:
    """Runs `work(*arguments)`, a function of a module in tests/, in a process of its own."""

    def __init__(self, work, *arguments):
        self._reader, writer = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(target=_main, args=(writer, work, arguments), daemon=True)
        self.process.start()
        writer.close()

    def result(self):
        """What it returned, or None if it was killed."""
        try:
            assert self._reader.poll(120), "the child hangs"
            return self._reader.recv()
        except EOFError:
            self.process.join()
            assert self.process.exitcode == -signal.SIGKILL
            return None
        finally:
            self.process.join(10)
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.join()
        self._reader.close()


def _main(writer, work, arguments):
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # looking for them is most of a child's start
    writer.send(asyncio.run(work(*arguments)))


def note(path, line):
    """An effect that outlives a kill."""
    with open(path, "a") as file:
        file.write(f"{line}\n")


def noted(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []


def bank(journal, effects, step=lambda: None, seconds=0.0):
    """`step` is called at each point where a process could die."""

    async def act(name, context):
        step()
        note(effects, f"{name} {context.idempotency_key}")
        step()
        await asyncio.sleep(seconds)
        return {"did": name, "receipt": os.urandom(4).hex()}

    @tool(reads=[])
    async def accounts():
        return [os.urandom(4).hex() for _ in range(2)]

    @tool(writes="account:{name}", confirm=False)
    async def charge(name: str, context: Context, after: str = ""):
        return await act(name, context)

    @tool(writes="account:{name}", confirm=False, idempotent=True)
    async def put(name: str, context: Context):
        return await act(name, context)

    @tool(writes="account:{name}")
    async def refund(name: str, context: Context):
        return await act(name, context)

    return Orchestrator([accounts, charge, put, refund], journal=journal)


async def run(make_journal, effects, calls, key, barrier=None, seconds=0.05):
    host = bank(make_journal(), effects, seconds=seconds)
    if barrier:
        barrier.wait(60)
    results = await host.run(calls, key=key, caller="ann")
    return results.id, list(results)


async def resume(make_journal, effects, batch_id, decisions, barrier=None):
    host = bank(make_journal(), effects, seconds=0.05)
    if barrier:
        barrier.wait(60)
    return list(await host.resume(batch_id, decisions, caller="ann"))


CRASH_CALLS = [
    Call("", "accounts"),
    Call("", "charge", {"name": "each-{{call:1[each]}}"}),
    Call("", "charge", {"name": "first"}),
    Call("", "charge", {"name": "second", "after": "{{call:3.receipt}}"}),
    Call("", "put", {"name": "put"}),
    Call("", "refund", {"name": "refund"}),
    Call("", "charge", {"name": "last"}),
]


async def finish(host, key, on_result=lambda event: None):
    """Runs `CRASH_CALLS` by key, and approves what asks."""
    async with host.start(CRASH_CALLS, key=key) as batch:
        async for event in batch:
            if event.kind == "finished":
                on_result(event.result)
    results = batch.results
    if results.pending:
        results = await host.resume(results.id, {6: True})
    for result in results:
        on_result(result)
    return results


async def run_and_die(make_journal, folder, seed, fatal_step):
    """Dies at that step. At a save's, a seeded moment later, so as to die inside the commit too."""
    journal, steps, rng = make_journal(), 0, random.Random(seed)

    def step(delay=0.0):
        nonlocal steps
        steps += 1
        if steps == fatal_step:
            if delay:
                signal.setitimer(signal.ITIMER_REAL, delay)
            else:
                die()

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    async def watched_save(*arguments, save=journal.save):
        step(rng.choice([0.0, 1e-6 + rng.random() / 1000]))
        await save(*arguments)
        step()

    def on_result(result):
        if result.ok:
            note(f"{folder}/seen", result.json)

    signal.signal(signal.SIGALRM, die)
    journal.save = watched_save
    await finish(bank(journal, f"{folder}/effects", step), f"crash-{seed}", on_result)
    if fatal_step:
        die()
    return steps
