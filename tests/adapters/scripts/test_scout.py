"""Which reads start early, in virtual time. Every call takes a second."""

import textwrap

import anyio
import pytest

from support.script_world import World
from support.virtual_time import virtual
from toolweave import Orchestrator, TurnCutOff, tool
from toolweave_adapters.scripts import Session
from toolweave_adapters.scripts._scout.scout import Scout

pytestmark = pytest.mark.usefixtures("on_the_loop")


async def run(code, world=None, **options):
    world = world or World()
    outcome = await Session(world.orchestrator).run(textwrap.dedent(code), **options)
    return world, outcome


SHAPES = {
    "loop": ("for i in range(10): print(get(row(i)['n']))", 2),
    "helper": ("def f(i):\n  r = row(i)\n  return get(r['n'])\n[f(i) for i in range(10)]", 2),
    "helper that returns early": (
        "def f(i):\n  if not row(i)['ids']: return 0\n  return get(i)\n[f(i) for i in range(10)]",
        2,
    ),
    "recursion": ("def f(n): return get(n) + f(n - 1) if n else 0\nf(5)", 1),
    "enumerate": ("for n, i in enumerate(range(9), 1): print(n, get(row(i + n)['n']))", 2),
    "generator": ("for r in (row(i) for i in range(9) if i % 2): print(get(r['n']))", 2),
    "lambda": ("f = lambda i: get(i) + 1\nf(1) + f(2)", 1),
    "alias": ("for f in [get, row]: print(f(1))", 1),
    "while": ("i = 0\nwhile i < 10:\n  print(get(i))\n  i += 1", 1),
    "continue": ("for i in range(10):\n  if get(i) % 2: continue\n  print(row(i))", 2),
    "try": ("for i in range(10):\n  try: print(check(i))\n  except Exception as e: print(e)", 1),
    "accumulate": ("n, out = 0, {}\nfor i in range(9):\n  n += get(i)\n  out[i] = row(i)\nn", 1),
    "group": ("g = {}\nfor i in range(9): g.setdefault(get(i) % 2, []).append(i)\ng", 1),
    "append under if": ("xs = []\nfor i in range(9):\n  if get(i) % 2: xs.append(i)\nxs", 1),
    "f-string": ("f'{get(1)} {get(2):>{get(0)}}'", 1),
    "unpacking": ("for a, b in [(1, 2), (3, 4)]:\n  x, y = get(a), get(b)", 1),
    "nested": ("{i: [get(j) for j in row(i)['ids']] for i in range(8)}", 2),
    "sort key": ("sorted(range(9), key=lambda i: get(i))", 1),
    "map": ("sum(map(get, range(9)))", 1),
    "keywords": ("[get(**{'key': i}) for i in range(3)] + [get(*[7])]", 1),
    "after the clock": ("import time\nt = time.time()\n[get(i) for i in range(9)]", 1),
    "shadowed builtins": ("id = list = type = len = 3\n[get(i) for i in range(id)]", 1),
    "dataclass": (
        "from dataclasses import dataclass\n@dataclass\nclass P:\n  n: int\n"
        "[P(get(i)) for i in range(5)]",
        1,
    ),
    "awaited": ("for i in range(10): print(await get((await row(i))['n']))", 2),
    "main": (
        "import asyncio\nasync def main():\n  return [await get(i) for i in range(5)]\n"
        "asyncio.run(main())",
        1,
    ),
    "reads past writes of other keys": ("for i in range(5): put(i, get(i) + 1)", 6),
    "reads past writes that may come": ("for i in range(9):\n  if get(i) > 20: put(i, 0)", 3),
    "the same by an item": (
        "for o in [{'id': i} for i in range(9)]:\n  if get(o['id']) < 20: continue\n"
        "  put(key=o['id'], value=0)",
        3,
    ),
    "many": ("sum(get(i) for i in range(300))", 1),
}


@pytest.mark.parametrize(("code", "rounds"), SHAPES.values(), ids=SHAPES)
@virtual
async def test_a_script_takes_the_time_of_its_longest_chain(code, rounds):
    world, outcome = await run(code)
    assert outcome.error is None
    assert world.rounds == rounds
    assert len(world.started) == len(outcome.results)


GUARDS = {
    "if": "if get(1) > 99: row(7)",
    "else": "if get(1) < 99: pass\nelse: row(7)",
    "and": "get(1) > 99 and row(7)",
    "comparison": "99 < get(1) < row(7)['n']",
    "raise": "if get(1) < 99: raise ValueError\nrow(7)",
    "assert": "assert get(1) > 99\nrow(7)",
    "raise in a helper": "def f(n):\n  if n < 99: raise ValueError\nf(get(1))\nrow(7)",
    "raise in a skipped helper": "def f(): raise ValueError\nif get(1): f()\nrow(7)",
    "return": "def f():\n  if get(1) < 99: return\n  row(7)\nf()",
    "break": "for i in [1, 7]:\n  if row(i)['n']: break",
    "for else": "for i in [1]:\n  if get(i): break\nelse: row(7)",
    "any": "any(row(i) for i in [1, 7])",
    "flag": "go = True\nif get(1): go = False\nif go: row(7)",
    "alias": "xs = [7]\nys = xs\nif get(1): ys.clear()\nfor i in xs: row(i)",
    "nested alias": "xs = [7]\nd = {4: xs}\nd[get(1)].clear()\nfor i in xs: row(i)",
    "attribute": "class C: pass\nc = C()\nc.go = True\nif get(1): c.go = False\nif c.go: row(7)",
    "method": "class C:\n  def f(self): raise ValueError\nif get(1): C().f()\nrow(7)",
    "closure": "xs = [7]\nf = lambda: xs.clear()\nif get(1): f()\nfor i in xs: row(i)",
    "iterator": "it = iter([7, 1][::-1] + [1])\nnext(it)\nif get(1): next(it)\nrow(next(it))",
    "except KeyError": "try:\n  row(1)['x']\n  row(7)\nexcept KeyError: pass",
    "match": "match get(1):\n  case 99: row(7)",
    "callback": "n = get(1)\nfor i in list(filter(lambda i: n > 99, [7])): row(i)",
    "never awaited": "async def f(): await row(7)\nc = f()\nget(1)",
}


@pytest.mark.parametrize("code", GUARDS.values(), ids=GUARDS)
@virtual
async def test_no_read_passes_an_undecided_guard(code):
    world, _ = await run(code)
    assert world.started
    assert world.start_of("row", 7) is None


@virtual
async def test_a_read_waits_for_the_writes_that_may_touch_its_key():
    world, outcome = await run("put(get(1), 50)\n[get(4), row(4)['n']]")
    assert outcome.value == [50, 5]
    assert (world.start_of("row", 4), world.start_of("get", 4)) == (0, 2)


@virtual
async def test_a_write_never_starts_early():
    world, _ = await run("row(1)\nput(2, 3)\nput(4, 5)")
    assert [entry[0] for entry in world.started] == [0, 1, 2]


@virtual
async def test_a_read_does_not_pass_a_sleep():
    world, _ = await run("import time\nget(1)\ntime.sleep(5)\nget(2)")
    assert world.start_of("get", 2) == 6


@virtual
async def test_a_dependent_read_starts_when_its_own_source_ends():
    world = World(lambda name, key: 9 if (name, key) == ("row", 0) else 1)
    await run("rows = [row(i) for i in range(3)]\nfor r in rows: get(r['n'])", world)
    assert world.start_of("get", 3) == world.start_of("get", 6) == 1


@virtual
async def test_an_early_failure_is_raised_only_where_the_script_reaches_it():
    world = World(lambda name, key: 5 if name == "row" else 1)
    _, outcome = await run("print(row(1)['n'])\nput(1, 2)\ncheck(5)\nput(3, 4)", world)
    assert world.start_of("check", 5) == 0
    assert (outcome.output, outcome.line, outcome.error.code) == ("3\n", 3, "not_found")
    assert world.writes == [("put", 1, 2)]


@virtual
async def test_a_read_that_is_never_reached_is_cancelled_and_left_out():
    world = World(lambda name, key: 1 if name == "check" else 9)
    began = anyio.current_time()
    _, outcome = await run("check(5)\nget(1)", world)
    assert world.start_of("get", 1) == 0
    assert [result.name for result in outcome.results] == ["check"]
    assert (world.log, round(anyio.current_time() - began)) == ([], 1)


@pytest.mark.parametrize("held", ["confirm", "sensitive", "policy"])
@virtual
async def test_a_read_that_asks_or_is_sensitive_waits_for_its_line(held):
    world = World()
    get, row = world.tools[:2]
    world.orchestrator = Orchestrator(
        [get, row if held == "policy" else tool(row, **{held: True})],
        approve=lambda request: True,
        policy=lambda request: "ask" if held == "policy" and request.name == "row" else "allow",
    )
    _, outcome = await run("[get(1), row(1)['n'], get(2)]", world)
    assert outcome.value == [4, 3, 7]
    assert (world.start_of("get", 2), world.start_of("row", 1)) == (0, 1)


@virtual
async def test_a_tool_that_reads_only_for_some_arguments_starts_early_for_those():
    began, started = anyio.current_time(), []

    @tool(read_only=lambda query: query.startswith("select"), confirm=False)
    async def sql(query: str) -> None:
        started.append(round(anyio.current_time() - began))
        await anyio.sleep(1)

    code = "for q in ['select 1', 'select 2', 'drop', 'select 3']: sql(q)\n1 / 0"
    outcome = await Session(Orchestrator([sql])).run(code)
    assert started == [0, 0, 1, 2]
    assert outcome.writes == ("line 1: sql('drop')",)


@virtual
async def test_helpers_of_earlier_scripts_are_looked_into():
    world = World()
    session = Session(world.orchestrator)
    await session.run("import json\nids = [1, 2, 3]\ndef f(i): return json.dumps(row(i))")
    assert (await session.run("[f(i) for i in ids]")).ok
    assert world.rounds == 1


@virtual
async def test_a_fan_out_after_a_long_chain_is_still_found():
    world, _ = await run(
        "n = 0\nfor i in range(60): n = get(n) % 9\n[row(n + i) for i in range(9)]"
    )
    assert world.rounds == 61


class TestGather:
    @pytest.mark.parametrize(
        "code",
        [
            "await asyncio.gather(*[put(i, 0) for i in range(40)])",
            "tasks = []\nfor i in range(40): tasks.append(put(i, 0))\nawait asyncio.gather(*tasks)",
            "ts = [asyncio.create_task(put(i, 0)) for i in range(40)]\n[await t for t in ts]",
            "from asyncio import gather\nawait gather(*(put(i, 0) for i in range(40)))",
        ],
    )
    @virtual
    async def test_writes_of_different_keys_overlap(self, code):
        world, outcome = await run(code)
        assert outcome.value == [i * 3 + 1 for i in range(40)]
        assert world.rounds == 1

    @virtual
    async def test_calls_are_ordered_as_in_a_batch(self):
        _, outcome = await run("await asyncio.gather(put(1, 7), get(1), put(1, 8), get(1))")
        assert outcome.value == [4, 7, 7, 8]

    @pytest.mark.parametrize(("key", "rounds", "store"), [("0", 6, {0: 4}), ("i", 2, None)])
    @virtual
    async def test_helpers_that_read_and_then_write_lose_no_update(self, key, rounds, store):
        world, _ = await run(f"""
            async def bump(i):
                await put({key}, await get({key}) + 1)
            await asyncio.gather(*[bump(i) for i in range(3)])
        """)
        assert world.store == (store or {0: 2, 1: 5, 2: 8})
        assert world.rounds == rounds

    @virtual
    async def test_helpers_that_only_read_overlap_past_any_guard(self):
        world, _ = await run("""
            async def f(i):
                assert await get(i)
                return await row(i)
            await asyncio.gather(f(1), f(2), f(3))
        """)
        assert world.rounds == 2

    @virtual
    async def test_a_failure_lets_the_others_finish(self):
        world, outcome = await run("await asyncio.gather(check(5), put(1, 2))")
        assert (outcome.error.code, outcome.line) == ("not_found", 1)
        assert world.writes == [("put", 1, 2)]

    @virtual
    async def test_return_exceptions(self):
        _, outcome = await run("""
            ends = await asyncio.gather(check(5), check(1), return_exceptions=True)
            [isinstance(end, Exception) for end in ends]
        """)
        assert outcome.value == [True, False]


async def written(code, cut_off=False):
    """A line every ten seconds, in pieces of three characters."""
    for line in code.splitlines(keepends=True):
        for start in range(0, len(line), 3):
            yield line[start : start + 3]
        await anyio.sleep(10)
    if cut_off:
        raise TurnCutOff("max_tokens")


class TestStreaming:
    @virtual
    async def test_reads_start_as_their_lines_end_and_writes_when_the_turn_does(self):
        world = World()
        code = "a = get(row(1)['n'])\nput(5, a)\nb = get(6)\nc = get(5)\n"
        assert (await Session(world.orchestrator).run(written(code))).ok
        assert world.started == [
            (0, "row", 1),
            (1, "get", 3),
            (20, "get", 6),
            (40, "put", 5, 10),
            (41, "get", 5),
        ]

    @virtual
    async def test_a_loop_is_not_entered_until_it_is_whole(self):
        world = World()
        code = "get(0)\nfor i in [1, 2]:\n    row(i)\n    break\nprint(1)\n"
        await Session(world.orchestrator).run(written(code))
        assert world.started == [(0, "get", 0), (40, "row", 1)]

    @virtual
    async def test_a_turn_that_is_cut_off_writes_nothing_and_sets_nothing(self):
        world = World()
        session = Session(world.orchestrator)
        outcome = await session.run(written("a = get(1)\nput(1, a)\n", cut_off=True))
        assert (outcome.error.code, outcome.results, world.writes) == ("cut_off", (), [])
        assert "'a' is not defined" in (await session.run("a")).error.message


@virtual
async def test_a_look_may_ask_the_host_more_often_than_monty_allows_by_default():
    world, outcome = await run("n = sum(map(get, range(600)))\n[row(n + i) for i in range(600)]")
    assert (outcome.ok, world.rounds) == (True, 2)


@virtual
async def test_looking_ends_once_every_call_has_been_started(monkeypatch):
    look, times = Scout.look, []
    monkeypatch.setattr(Scout, "look", lambda one: times.append(anyio.current_time()) or look(one))
    world, _ = await run("for i in range(9): print(get(i))", World(lambda name, key: key + 1))
    assert (world.rounds, len(times)) == (1, 1)
