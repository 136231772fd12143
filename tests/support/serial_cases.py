"""Seeded random batches over a small world, and what running them one at a time must give.

The oracle shares no code with the product: it is a plain loop, with keys as strings.

    world = World()
    case = make_case(seed)
    results = await Orchestrator(world.tools(), approve=approve).run(case)
    assert (outcomes(results), world.cells) == serial(case).outcome
"""

import copy
import random
from dataclasses import dataclass, field

import anyio

from toolweave import Call, Context, ToolError, tool

SHELVES = ["x", "xy", "z"]
BOXES = ["1", "2"]
# The world takes each of these for the same shelf or box, as a database or a file system may.
SPELLINGS = [str, str, str.upper, " {} ".format, lambda text: text.replace("1", "01")]
NO_VALUE = ("absent", "nothing")

# The mode of each key, for the oracle. "" is anything.
CLAIMS = {
    "get": [("r", "k/{shelf}/{box}/")],
    "scan": [("r", "k/{shelf}/")],
    "put": [("w", "k/{shelf}/{box}/")],
    "wipe": [("w", "k/{shelf}/")],
    "move": [("r", "k/{shelf}/{box}/"), ("w", "k/z/{box}/")],
    "pay": [("w", "k/{shelf}/{box}/")],
    "survey": [("r", "")],
    "scramble": [("w", "")],
    "pure": [],
    "browse": [("u", "session/")],
    "post": [("u", "session/"), ("w", "k/{shelf}/{box}/")],
}
DECLARED = {
    "get": {"reads": "k:{shelf}/{box}"},
    "scan": {"reads": lambda shelf: f"k:{shelf}"},
    "put": {"writes": "k:{shelf}/{box}", "confirm": False},
    "wipe": {"writes": "k:{shelf}", "confirm": False},
    "move": {"reads": "k:{shelf}/{box}", "writes": "k:z/{box}", "confirm": False},
    "pay": {"writes": "k:{shelf}/{box}"},
    "survey": {"read_only": True},
    "scramble": {"confirm": False},
    "pure": {"reads": []},
    "browse": {"reads": [], "uses": "session"},
    "post": {"writes": "k:{shelf}/{box}", "uses": "session", "confirm": False},
}
WEIGHTS = [5, 2, 5, 1, 2, 1.5, 1, 0.5, 2, 1, 1]


def effect(name, cells, shelf, box, n):
    """The cells after the call, as far as it writes them, and its value."""
    shelf, box = plainly(shelf), plainly(box)
    here = f"{shelf}/{box}"
    on_shelf = [key for key in cells if key.startswith(shelf + "/")]
    seen = {
        "scan": on_shelf,
        "wipe": on_shelf,
        "survey": list(cells),
        "scramble": list(cells),
        "pure": [],
        "browse": ["session"],
        "post": [here, "session"],
    }.get(name, [here])
    total = (n + sum((index + 1) * cells[key] for index, key in enumerate(seen))) % 9973
    written = {"move": [f"z/{box}"], "get": [], "scan": [], "survey": []}.get(name, seen)
    return dict.fromkeys(written, total * 7 + 1), {
        "n": total,
        "shelf": SHELVES[total % 3],
        "nothing": None,
    }


def plainly(spelled):
    return spelled.strip().lower().lstrip("0")


def fresh_cells():
    return {f"{shelf}/{box}": 1 for shelf in SHELVES for box in BOXES} | {"session": 1}


class World:
    """Tools that read, pause for `ticks * tick` seconds, then write: any overlap loses data."""

    def __init__(self, tick=0.001):
        self.tick = tick
        self.reset()

    def reset(self):
        self.cells = fresh_cells()
        self.spans = {}
        return self

    def tools(self, **options):
        return [self._tool(name, options) for name in DECLARED]

    def _tool(self, name, options):
        async def run(shelf: str, box: str, n: int, ticks: int, fail: bool, context: Context):
            assert context.position not in self.spans, "ran twice"
            began = anyio.current_time()
            written, value = effect(name, self.cells, shelf, box, n)
            await anyio.sleep(ticks * self.tick)
            self.spans[context.position] = began, anyio.current_time()
            if fail:
                raise ToolError("planted")
            self.cells |= written
            return value

        return tool(run, name=name, **DECLARED[name], **options)


async def approve(request):
    return request.arguments["ticks"] % 3 != 0


def make_case(seed, size=12):
    rng = random.Random(seed)
    trouble = rng.choice([0, 0.03, 0.1])
    calls = []
    for position in range(1, rng.randint(1, size) + 1):
        arguments = {
            "shelf": rng.choice(SPELLINGS)(rng.choice(SHELVES)),
            "box": rng.choice(SPELLINGS)(rng.choice(BOXES)),
            "n": rng.randrange(100),
            "ticks": rng.randint(1, 9),
            "fail": rng.random() < trouble,
        }
        for name in ("shelf", "n"):
            if position > 1 and rng.random() < 0.2:
                path = rng.choice(NO_VALUE) if rng.random() < trouble else name
                arguments[name] = f"{{{{call:{rng.randrange(1, position)}.{path}}}}}"
        if rng.random() < trouble / 2:
            arguments["surplus"] = 1
        name = "nonesuch" if rng.random() < trouble / 4 else rng.choices([*CLAIMS], WEIGHTS)[0]
        calls.append(Call(f"id{position}", name, arguments))
    return calls


def outcomes(results):
    return [result.value if result.ok else result.error.code for result in results]


@dataclass
class Turn:
    """One call in the serial run. Times are in ticks, with nothing but the rules to wait for."""

    name: str
    wide: list
    claims: list
    sources: list = field(default_factory=list)
    outcome: object = None
    denial: bool = False
    narrowed: float = 0
    start: float | None = None
    answered: float = 0
    gone: float = 0

    @property
    def writes(self):
        return any(mode == "w" for mode, _ in self.wide)

    @property
    def ok(self):
        return isinstance(self.outcome, dict)


@dataclass
class Serial:
    turns: list
    cells: dict

    @property
    def outcome(self):
        return [turn.outcome for turn in self.turns], self.cells


def conflict(first, its_claims, second, *, through_uses=True):
    if first.writes and second.writes and "pay" in (first.name, second.name):
        return True
    for mode, key in its_claims:
        for other_mode, other in second.claims:
            modes = {mode, other_mode}
            if modes == {"r"}:
                continue
            if (through_uses or "u" not in modes) and (
                key.startswith(other) or other.startswith(key)
            ):
                return True
    return False


def serial(calls):
    cells, turns = fresh_cells(), []
    for call in calls:
        turn, arguments = _bind(call, turns)
        reached = turn.answered
        for earlier in turns:
            if conflict(earlier, earlier.claims, turn):
                reached = max(reached, earlier.gone)
            elif conflict(earlier, earlier.wide, turn):
                reached = max(reached, earlier.narrowed)
        turn.gone = reached
        if turn.outcome is None:
            turn.answered = reached
            _run(turn, arguments, turns, cells)
        turns.append(turn)
    return Serial(turns, cells)


def _bind(call, turns):
    if call.name not in CLAIMS:
        return Turn(call.name, [("w", "")], [("w", "")], outcome="unknown_tool"), None
    arguments = copy.deepcopy(call.arguments)
    templates = CLAIMS[call.name]
    wide = [
        (mode, "" if call.name == "scan" else key.split("{shelf}")[0]) for mode, key in templates
    ]
    turn = Turn(call.name, wide, wide)
    shelf_known, broken = True, False
    for name, text in call.arguments.items():
        if isinstance(text, str) and text.startswith("{{"):
            position, path = text.strip("{}").removeprefix("call:").split(".")
            source = turns[int(position) - 1]
            turn.sources.append(source)
            turn.answered = max(turn.answered, source.answered)
            broken = broken or path in NO_VALUE
            if source.ok and path not in NO_VALUE:
                arguments[name] = source.outcome[path]
            elif name == "shelf":
                shelf_known = False
            if name == "shelf":
                turn.narrowed = source.answered
    invalid = "surplus" in arguments
    arguments |= {name: plainly(arguments[name]) for name in ("shelf", "box")}
    if invalid and not turn.sources:
        turn.claims = turn.wide = [(mode, key.split("{")[0]) for mode, key in wide]
    else:
        turn.claims = turn.wide = [(mode, key.format(**arguments)) for mode, key in wide]
        if shelf_known:
            turn.claims = [(mode, key.format(**arguments)) for mode, key in templates]
    if starved := [source for source in turn.sources if not source.ok]:
        turn.outcome, turn.denial = "skipped", all(source.denial for source in starved)
    elif broken or invalid:
        turn.outcome = "invalid_reference" if broken else "invalid_arguments"
    return turn, arguments


def _run(turn, arguments, turns, cells):
    spoilers = [
        earlier
        for earlier in turns
        if turn.writes and earlier.writes and not earlier.ok
        if conflict(earlier, earlier.claims, turn, through_uses=False)
    ]
    denials_only = all(earlier.denial for earlier in spoilers)
    if spoilers and not (denials_only and turn.name == "pay"):
        turn.outcome, turn.denial = "skipped", denials_only
    elif turn.name == "pay" and arguments["ticks"] % 3 == 0:
        turn.outcome, turn.denial = "denied", True
    else:
        turn.start = turn.answered
        turn.answered = turn.gone = turn.start + arguments["ticks"]
        written, value = effect(turn.name, cells, *(arguments[n] for n in ("shelf", "box", "n")))
        turn.outcome = "tool_error" if arguments["fail"] else value
        if turn.ok:
            cells |= written
