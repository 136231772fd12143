"""What a session is between two scripts, and its form as text.

Monty's own dump of the variables, the *image*, opens only in the version of Monty that made it. So
the state also has a *history*: each script with the replies that it was given. Running those again
makes the same variables in any version, and calls no tool.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, Self

from pydantic_monty import __version__ as MONTY

from ._functions import BUILTINS, BY_NAME
from ._interpret import PRELUDE, Rest, interpret
from ._limits import ScriptLimits, Stopped
from ._program import Program, Site
from ._steps import Question, Reply
from ._workers import Worker

_VERSION = 1
_HELPERS_VERSION = 3
"""An image holds the modules in `_inside`. Raise this when scripts come to need newer ones."""
_LARGEST_HISTORY = 32_000_000

Recorded = tuple[int, bool, str, str]
"""A question's checksum, whether the script was given a future, and the reply."""


class Script(NamedTuple):
    code: str
    steps: list[Recorded]
    shadowed: list[str]


@dataclass(frozen=True, slots=True)
class State:
    """Attributes:
    ids: The scripts that made it, in order.
    image_limits: The seconds and bytes that it was made under, which Monty will not raise.
    history: Those of them that touched a variable. None once it has grown too large to keep.
    history_size: Its characters.
    names: Every name that those scripts bound.
    definitions: For the scout, the text of each top-level `def` or import, by its name.
    methods: `Program.methods` of those scripts.
    secrets: `Calls.secrets` of those scripts.
    """

    ids: tuple[str, ...] = ()
    image: bytes | None = None
    image_limits: tuple[float, float] = (0, 0)
    history: tuple[Script, ...] | None = ()
    history_size: int = 0
    names: frozenset[str] = frozenset()
    definitions: Mapping[str, str] = field(default_factory=dict)
    methods: frozenset[str] = frozenset()
    secrets: frozenset[str] = frozenset()

    @property
    def shadowed(self) -> list[str]:
        """The builtins whose names those scripts gave to functions of their own."""
        return [name for name in self.definitions if name in BUILTINS]

    def is_touched_by(self, program: Program) -> bool:
        return bool(program.bound) or self.is_read_by(program)

    def is_read_by(self, program: Program) -> bool:
        return not program.used.isdisjoint(self.names | BY_NAME if self.names else ())

    def after(self, id: str, script: Script, program: Program, image: bytes, failed: bool) -> Self:
        """The state that a script leaves, which touched a variable."""
        size = self.history_size + len(script.code) + sum(len(one[3]) + 20 for one in script.steps)
        kept = self.history is not None and size <= _LARGEST_HISTORY
        earlier = {n: text for n, text in self.definitions.items() if n not in program.bound}
        return replace(
            self,
            ids=(*self.ids, id),
            image=image,
            history=(*(self.history or ()), script) if kept else None,
            history_size=size,
            names=self.names | program.bound,
            definitions=earlier if failed else earlier | program.definitions,
            methods=self.methods | program.methods,
        )

    def under(self, limits: ScriptLimits) -> Self:
        """The same variables, for a script with these limits."""
        seconds, memory = self.image_limits
        is_raised = limits.cpu_seconds > seconds or limits.memory > memory
        image = None if is_raised and self.history is not None else self.image
        return replace(self, image=image, image_limits=(limits.cpu_seconds, limits.memory))

    async def restore(self, worker: Worker, modules: Sequence[str]) -> None:
        """Give a fresh worker these variables, and these modules from `_inside`."""
        if self.image is not None:
            await worker.load(self.image)
            await worker.import_modules(modules)
            return
        if self.history is None:
            raise _lost()
        await worker.set_up(PRELUDE + "".join(f"\nimport {one}" for one in modules))
        for script in self.history:
            program = Program(script.code, script.shadowed)
            await worker.import_modules(program.modules)
            await interpret(worker, program, _Replay(script))

    def dumps(self) -> str:
        stored = asdict(replace(self, history=None))
        stored |= {
            "version": _VERSION,
            "monty": MONTY,
            "helpers": _HELPERS_VERSION,
            "image": self.image and base64.b64encode(self.image).decode(),
            "history": self.history,
        }
        return json.dumps(stored, default=sorted)

    @classmethod
    def loads(cls, text: str) -> Self:
        stored = json.loads(text)
        if stored["version"] != _VERSION:
            raise ValueError(f"it is stored in version {stored['version']}, and this is {_VERSION}")
        image, history = stored["image"], stored["history"]
        opens = (stored["monty"], stored["helpers"]) == (MONTY, _HELPERS_VERSION)
        return cls(
            tuple(stored["ids"]),
            base64.b64decode(image) if image and opens else None,
            tuple(stored["image_limits"]),
            None if history is None else tuple(Script(*script) for script in history),
            stored["history_size"],
            frozenset(stored["names"]),
            stored["definitions"],
            frozenset(stored["methods"]),
            frozenset(stored["secrets"]),
        )


class _Replay:
    """A host that gives the replies of an earlier run."""

    def __init__(self, script: Script) -> None:
        self._steps = script.steps

    def begin(self, number: int, question: Question, site: Site) -> bool:
        if number >= len(self._steps) or self._steps[number][0] != question.checksum:
            raise _lost()
        return self._steps[number][1]

    async def finish(self, number: int, rest: Rest) -> Reply:
        return Reply(*self._steps[number][2:])


class VariablesLost(Stopped):
    """A state could not be restored, so the session has to start empty."""


def _lost() -> Stopped:
    return VariablesLost(
        "script_error",
        "The variables of earlier scripts were lost in an upgrade, so this script did not go on.",
        "Write a script that does not use them.",
    )
