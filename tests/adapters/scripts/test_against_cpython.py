"""Random scripts give the output, value, error and writes that CPython gives, in any schedule."""

import ast
import io
import logging
import os
import random
from collections import Counter
from functools import partial

import anyio
import pytest

from support.script_grammar import Grammar
from support.script_world import World
from support.virtual_time import virtual
from toolweave import ToolError
from toolweave_adapters.scripts import Session, _pool, _workers

SEEDS = range(*map(int, os.environ.get("SCRIPT_SEEDS", "0:60").split(":")))


def approves(value):
    return value % 4 != 0


class InOrder:
    """A session in CPython, which makes each call as it reaches it."""

    def __init__(self):
        self.world, self.calls, self.any_failed = World(), [], False
        self._names = {"ToolError": ToolError, "in_turn": lambda *values: values}
        self._names |= {one.name: partial(self._call, one.name) for one in self.world.tools}

    def _call(self, name, key, value=None):
        self.calls.append((name, key))
        try:
            if name == "pay" and not approves(value):
                raise ToolError("denied")
            return self.world.call(name, key, value)
        except ToolError:
            self.any_failed = True
            raise

    def run(self, code):
        """Its output, its value and the line of its error."""
        code = code.replace("await asyncio.gather", "in_turn")
        output, body = io.StringIO(), ast.parse(code).body
        self._names["print"] = partial(print, file=output)
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
        try:
            exec(compile(ast.Module(body, []), code, "exec"), self._names)
            value = last and eval(compile(ast.Expression(last), code, "eval"), self._names)
        except (ValueError, ToolError) as error:
            frame, line = error.__traceback__, None
            while frame:
                line = frame.tb_lineno if frame.tb_frame.f_code.co_filename == code else line
                frame = frame.tb_next
            return output.getvalue(), None, line
        return output.getvalue(), as_lists(value), None


def as_lists(value):
    return [as_lists(one) for one in value] if isinstance(value, list | tuple) else value


async def streamed(code):
    for start in range(0, len(code), 40):
        await anyio.sleep(0.5)
        yield code[start : start + 40]


def start_over_at_random(monkeypatch, rng):
    """As if some steps were too slow for a quick worker, but with no thread to upset the clock."""
    step = _workers.Worker.step

    async def unreliable(worker, *request):
        worker._thread = worker._thread and worker._thread.close()
        if not worker._patient and rng.random() < 0.05:
            raise _workers.TooSlow
        return await step(worker, *request)

    monkeypatch.setattr(_workers.Worker, "step", unreliable)


@pytest.mark.parametrize("seed", SEEDS)
@virtual
async def test_a_random_script_runs_as_it_does_in_cpython(seed, on_the_loop, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "toolweave")
    rng = random.Random(seed)
    if seed % 3 == 0:
        start_over_at_random(monkeypatch, rng)
    if seed % 5 < 2:  # as when many scripts run: each wait is spent without a process
        monkeypatch.setattr(_pool.Pool, "keep", lambda pool: False)
    scripts = Grammar(rng, failures=seed % 4 == 1, pauses=seed % 4 == 2).scripts()
    expected, world = InOrder(), World(lambda name, key: rng.choice([0.5, 1, 1, 3]))
    session, made = Session(world.orchestrator), []
    for code in scripts:
        outcome = await session.run(streamed(code) if seed % 4 == 3 else code)
        while outcome.pending:
            decisions = {one.key: approves(one.arguments["value"]) for one in outcome.pending}
            session = Session(world.orchestrator)
            outcome = await session.resume(outcome.id, decisions)
        line = outcome.line if outcome.error else None
        output, value, expected_line = expected.run(code)
        if line and "in the try on" in outcome.error.message:
            assert code.splitlines()[line - 1].strip() == "try:"
            line = expected_line or line
        assert (outcome.output, outcome.value, line) == (output, value, expected_line), (
            outcome.error
        )
        made += [result.name for result in outcome.results]
    assert world.writes == expected.world.writes, scripts
    assert made == [name for name, _ in expected.calls]
    assert "scout_gave_up" not in caplog.text
    if not expected.any_failed:
        # No read passed a guard or a write, or ran again after a pause.
        assert Counter(entry[1:3] for entry in world.started) == Counter(expected.calls)
        assert Counter(world.log) == Counter(expected.world.log)
