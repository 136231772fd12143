"""Run the rewritten script on the replies known so far, and start the reads that it reaches.

Each *look* begins at a checkpoint: the scout's state at the first call that had no reply last time.
Up to there it was exact, so no part of a long script is run exactly more than once. Nothing that
goes wrong here matters to the script, which then only waits for more of its calls in turn.
"""

import ast
import logging
import math
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_monty import (
    ExternalResult,
    FunctionSnapshot,
    MontyComplete,
    MontyRuntimeError,
    NameLookupSnapshot,
    ResourceLimits,
)

from toolweave.lowlevel import Claim, conflict, logger

from .._calls import Calls, Step
from .._effects import Analysis
from .._functions import Function
from .._interpret import host_function
from .._program import Program
from .._state import State
from .._steps import OS_FUNCTIONS, VALUE, Question, Reply, answer
from .._workers import Worker, Workers, off_loop_if_long
from .expressions import SCOUT
from .statements import ASK, rewrite

_MOST_UNADOPTED = 1000
_MOST_WRITES_AHEAD = 100
# How many iterations a look goes on for without reaching a call. Fruitless looks shorten it.
_LONGEST_REACH, _SHORTEST_REACH = 2000, 50

# Looking is paid for in credit, of which one unit is about the cost of one question to the host.
# That keeps a script's cost linear even where looking finds nothing, as in a long chain.
_FIRST_CREDIT = 3000
_COST_OF_LOOK = 20
_BYTES_PER_UNIT = 5000
_CREDIT_PER_FIND = 16
_CREDIT_PER_CALL = 1
_CREDIT_PER_SECOND_WAITED = 2000
# A look first catches up with the script, which doubles the cost of each call. So after this many
# fruitless looks from one line, the scout looks from there only while calls take this long.
_FRUITLESS_LOOKS, _SLOW_CALL = 8, 0.01

_EMPTY_SCOUTS: dict[tuple[str, ...], bytes] = {}
"""By a program's modules, an empty session with them and the scout's, which are slow to compile."""


def analyse(
    program: Program, state: State, functions: Mapping[str, Function]
) -> tuple[list[ast.stmt], Analysis]:
    """The script after the earlier definitions that it uses, and what is known about them."""
    earlier: dict[str, ast.stmt] = {}
    wanted = set(program.used)
    while wanted:
        name = wanted.pop()
        if name in state.definitions and name not in earlier:
            earlier[name] = ast.parse(state.definitions[name]).body[0]
            wanted |= {node.id for node in ast.walk(earlier[name]) if isinstance(node, ast.Name)}
    statements = [*earlier.values(), *program.tree.body]
    variables = state.names - earlier.keys()
    return statements, Analysis(statements, functions, variables, state.methods | program.methods)


class Scout:
    """Args:
    most_calls: How many calls the script and the scout may make together.
    can_pause: A call that needs approval pauses the script, so nothing after it is worth reading.

    Attributes:
        latest_wait: The seconds that the script's latest wait for a call took.
    """

    def __init__(
        self,
        workers: Workers,
        limits: ResourceLimits,
        calls: Calls,
        functions: Mapping[str, Function],
        most_calls: int,
        can_pause: bool,
    ) -> None:
        self._workers, self._calls, self._functions = workers, calls, functions
        # The rewritten script is slower than the real one, which must not be held up for long.
        self._limits: ResourceLimits = {**limits, "max_turn_duration_secs": 0.25}
        self._most_calls, self._can_pause = most_calls, can_pause
        self._script: tuple[Program, State] | None = None
        self._text: str | None = None
        self._checkpoint: bytes | None = None
        self._asked_before_checkpoint: dict[str, int] = {}
        self._drops = 0
        # Why a look might find more. Each reason has its own credit, so that many fruitless looks
        # after replies cannot keep the scout from calls that it has not seen at all.
        self._credit = {"unseen call": float(_FIRST_CREDIT), "reply": float(_FIRST_CREDIT)}
        self._reasons: set[str] = set()
        self._saw_every_call = False  # so no reply can show it another
        self._earned = 0.0
        self._reach = _LONGEST_REACH
        self._line: int | None = None
        self._fruitless: Counter[int | None] = Counter()
        self.latest_wait = math.inf

    def follow(self, program: Program, state: State) -> None:
        """Look ahead in this program from now on. It begins as the one before it did."""
        self._script, self._text, self._checkpoint = (program, state), None, None
        self._reasons.add("unseen call")

    def note_call(self, step: Step) -> None:
        """The script has made a call itself."""
        self._line = step.line
        self._earned += _CREDIT_PER_CALL
        self._reasons.add("unseen call")

    def note_reply(self, step: Step) -> None:
        if step.awaited_by_scout and not self._saw_every_call:
            self._reasons.add("reply")

    def note_idle(self, seconds: float) -> None:
        self._earned += seconds * _CREDIT_PER_SECOND_WAITED

    def wants_to_look(self) -> bool:
        if self._script is None or self._calls.is_replaying:
            return False
        in_vain = self._fruitless[self._line] >= _FRUITLESS_LOOKS and not self._calls.unadopted
        return not (in_vain and self.latest_wait < _SLOW_CALL) and self._payer() is not None

    async def look(self) -> None:
        payer = self._payer()
        assert payer is not None
        self._reasons.clear()
        self._saw_every_call = False
        if self._drops != self._calls.drops:  # the checkpoint may rest on one of them
            self._drops, self._checkpoint = self._calls.drops, None
        try:
            await self._prepare()
            self._credit[payer] -= await self._workers.run(self._look, self._limits)
        except Exception as error:  # mostly a limit; the script does not depend on its scout
            if log := logger("toolweave", logging.DEBUG):
                log.debug("scout_gave_up", cause=type(error).__name__)
            self._script = None

    def _payer(self) -> str | None:
        affordable = (one for one in self._reasons if self._credit[one] + self._earned > 0)
        return min(affordable, default=None)

    async def _prepare(self) -> None:
        assert self._script is not None
        program, state = self._script
        self._text = self._text or await off_loop_if_long(
            program.text, lambda: rewrite(*analyse(program, state, self._functions))
        )
        if program.modules not in _EMPTY_SCOUTS:  # made without limits: an image carries its own
            make = partial(_empty_scout, program.modules)
            _EMPTY_SCOUTS[program.modules] = await self._workers.run(make, {})

    async def _look(self, worker: Worker) -> float:
        """Returns its cost."""
        look = _Look(self._calls, self._functions, self._most_finds(), self._reach, self._can_pause)
        try:
            at = await self._start(worker, look)
            while isinstance(at, FunctionSnapshot | NameLookupSnapshot):
                if isinstance(at, NameLookupSnapshot):
                    name = at.variable_name
                    if name == ASK or name in self._functions:
                        at = await worker.step(partial(at.resume, value=host_function(name)))
                    else:
                        at = await worker.step(at.resume)
                    continue
                was_exact = not look.is_ahead
                result = look.answer(at)
                if was_exact and (look.is_ahead or result is None):
                    await self._save_checkpoint(worker, at, look)
                if result is None:
                    break
                at = await worker.step(at.resume, result)
            if isinstance(at, MontyComplete) and not look.left_calls:
                self._saw_every_call = at.output
        except MontyRuntimeError as error:
            if isinstance(error.exception(), MemoryError | TimeoutError):
                raise
            # Any other exception is the script's own, and the real one will get there too.
        self._fruitless[self._line] = 0 if look.found else self._fruitless[self._line] + 1
        self._reach = _LONGEST_REACH if look.found else max(self._reach // 4, _SHORTEST_REACH)
        size = len(self._checkpoint or b"") / _BYTES_PER_UNIT
        return _COST_OF_LOOK + size + look.cost - look.found * _CREDIT_PER_FIND

    def _most_finds(self) -> int:
        early = len(self._calls.unadopted)
        return min(_MOST_UNADOPTED - early, self._most_calls - len(self._calls.steps) - early)

    async def _start(self, worker: Worker, look: "_Look") -> Any:
        if self._checkpoint is not None:
            look.asked = ChainMap({}, self._asked_before_checkpoint)
            return await worker.go_on_from(self._checkpoint)
        assert self._script is not None
        assert self._text is not None
        program, state = self._script
        self._asked_before_checkpoint = {}
        look.cost += len(self._text) / 100
        if state.is_read_by(program):
            await state.restore(worker, [SCOUT, *program.modules])
        else:
            await worker.load(_EMPTY_SCOUTS[program.modules])
        return await worker.start(self._text)

    async def _save_checkpoint(self, worker: Worker, at: FunctionSnapshot, look: "_Look") -> None:
        self._checkpoint = await worker.step(at.dump)
        self._asked_before_checkpoint |= look.asked_while_exact


async def _empty_scout(modules: Sequence[str], worker: Worker) -> bytes:
    await State().restore(worker, [SCOUT, *modules])
    return await worker.step(worker.session.dump)


class _Look:
    """Answers the scout's questions during one look.

    Attributes:
        asked: How many times each question has been asked.
        asked_while_exact: What this look changed in that before it got ahead.
        found: The reads that it started.
        left_calls: It came to a call that it did not start.
    """

    def __init__(
        self,
        calls: Calls,
        functions: Mapping[str, Function],
        most_finds: int,
        reach: int,
        can_pause: bool,
    ) -> None:
        self._calls, self._functions = calls, functions
        self._most_finds, self._can_pause = most_finds, can_pause
        self._unknown: ExternalResult = {"return_value": reach}
        self._writes_ahead: list[Sequence[Claim]] = []
        self.asked: ChainMap[str, int] = ChainMap()
        self.asked_while_exact: dict[str, int] = {}
        self.is_ahead = False
        self.found = 0
        self.left_calls = False
        self.cost = 0.0

    def answer(self, at: FunctionSnapshot) -> ExternalResult | None:
        """What to resume the scout with, or None if it is to stop."""
        name, args = at.function_name, at.args
        if name == ASK:
            idle_steps, *call = args
            self.cost += idle_steps + self.is_ahead
            return self._call(*call) if call else None
        # The clock, or a call from code that was not rewritten. Neither can take "unknown".
        if at.is_os_function and name not in OS_FUNCTIONS:
            return None
        asked = (
            Question.to_system(name, args) if at.is_os_function else Question(name, args, at.kwargs)
        )
        reply = None if self.is_ahead else self._known(asked)
        return reply and answer(reply, name, args)

    def _call(
        self,
        name: str,
        line: int | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        missing: Sequence[int | str] | None,
    ) -> ExternalResult | None:
        function, step = self._functions[name], Step(Question(name, args, kwargs), line)
        if step.question.refusal is not None:
            return None
        if line is None:  # it is in skipped code, and may never be made
            return self._not_started(step, function, missing)
        if missing == [] and not self._writes_ahead and (reply := self._known(step.question)):
            return _found(reply)
        self.is_ahead = True
        if missing == []:
            occurrence = self.asked.get(step.question.key, 0)
            begun = self._calls.find(step.question.key, occurrence)
            if begun is not None and (begun.number is not None or not begun.was_declined):
                return self._begun(begun)
            if begun is None and (function.always_reads or function.tool.read_only_if):
                self._calls.prepare(step, function)
                if step.call is None or self.found >= self._most_finds:
                    return None
                if self._may_start(step):
                    return self._unknown
        return self._not_started(step, function, missing)

    def _known(self, question: Question) -> Reply | None:
        step = self._calls.find(question.key, self.asked.get(question.key, 0))
        reply = None if step is None else self._calls.preview(step)
        if reply is not None:
            self._count(question)
        return reply

    def _count(self, question: Question) -> None:
        self.asked[question.key] = count = self.asked.get(question.key, 0) + 1
        if not self.is_ahead:
            self.asked_while_exact[question.key] = count

    def _begun(self, step: Step) -> ExternalResult | None:
        if step.reply is None and step.function is not None and self._will_pause(step.function):
            return None
        if step.number is None and self._is_behind_write(step):
            self.left_calls = True
            return self._unknown  # it was started for another place in the script
        self._count(step.question)
        if self._writes_ahead and (reply := self._calls.preview(step)):
            return _found(reply)
        step.awaited_by_scout = True
        return self._unknown

    def _may_start(self, step: Step) -> bool:
        if self._is_behind_write(step):
            return False
        self._calls.start_early(step)
        self._count(step.question)
        step.awaited_by_scout = True
        self.found += not step.was_declined
        return not step.was_declined

    def _not_started(
        self, step: Step, function: Function, missing: Sequence[int | str] | None
    ) -> ExternalResult | None:
        """A call that is left to the script. Later reads may pass it if they do not conflict."""
        self.left_calls = True
        if self._will_pause(function):
            return None
        if function.always_reads:
            return self._unknown
        self._calls.prepare(step, function)
        if step.call is None or len(self._writes_ahead) >= _MOST_WRITES_AHEAD:
            return None
        unknown = (
            function.positions
            if missing is None
            else [
                function.positions[one]
                if isinstance(one, int)
                else function.parameters.get(one, one)
                for one in missing
            ]
        )
        self._writes_ahead.append(self._calls.claims(step, unknown))
        return self._unknown

    def _will_pause(self, function: Function) -> bool:
        return self._can_pause and function.tool.confirm is True

    def _is_behind_write(self, step: Step) -> bool:
        self.cost += math.sqrt(len(self._writes_ahead))
        return any(conflict(write, self._calls.claims(step)) for write in self._writes_ahead)


def _found(reply: Reply) -> ExternalResult:
    return answer(Reply(VALUE, f"[{reply.text}]") if reply.kind == VALUE else reply)
