"""Where Monty alone would give another result than CPython without any error."""

import io
import random
import re
from functools import partial

import pytest

from support.script_world import World
from support.virtual_time import virtual
from toolweave import Orchestrator, ToolError, tool
from toolweave_adapters.scripts import ScriptLimits, Session, _state


def printed_by_cpython(code):
    world, output = World(), io.StringIO()
    names = {one.name: partial(world.call, one.name) for one in world.tools}
    exec(code, names | {"ToolError": ToolError, "print": partial(print, file=output)})
    return output.getvalue()


LAZY = [
    "z = zip([1, 2], 'ab')\nprint(list(z), list(z), bool(zip([], [])))",
    "e = enumerate('ab', start=3)\nprint(next(e), list(e), list(e))",
    "r = reversed([1, 2, 3])\nprint(sum(r), sum(r))",
    "xs = [1, 2, 3]\nfor x in reversed(xs): xs[0] = 9; print(x)\nfor x in reversed(xs): xs.clear()",
    "xs = [1, 1, 1]\nfor i, (a, b) in enumerate(zip(xs, [1, 2])): xs[i + 1] = a + b\nprint(xs)",
    "it = iter(range(6))\nfor a, b in zip(it, it): break\nprint(list(it))",
    "try:\n  for p in zip('ab', 'cd', 'e', strict=1): print(p)\nexcept ValueError as e: print(e)",
    "from itertools import count, islice\nprint(*islice((n for n in count() if n % 2), 3))",
    "seen = set()\nfor x in (x for x in [1, 2, 1] if x not in seen): seen.add(x); print(x)",
    "def big(x): return x > n\nn = 1\ng = (x for x in [2, 3] if big(x))\nn = 2\nprint(*g)",
    "def f(xs): return (x for row in xs for x in row)\ng = f([[1], [2]])\nprint(sum(g), sum(g))",
    "def f(): return (get(i) for i in [1, 2])\ng = f()\nprint(sum(g), sum(g))",
    "g = (1 / x for x in [1, 0])\nprint(next(g))",
    "import random\ng = (random.randint(1, 1) for _ in 'ab')\nprint(*g)",
    "import random as r\nrng = r.Random()\ng = (rng.randint(1, 1) for _ in 'ab')\nprint(*g)",
    "import time as t\ng = (t.time() > 0 for _ in 'ab')\nprint(*g)",
    "import math, re\ng = (math.sqrt(int(re.match('.+', s).group())) for s in ['4', ''])\n"
    "print(next(g))",
    "def f(n): return (x for m in [n] if m for x in [m, *f(m - 1)])\nprint(sum(f(40)))",
    "m, f = map(abs, [-1]), filter(None, [0, 1])\nprint(list(m), list(m), list(f), list(f))",
]
ERRORS = [
    "try:\n  try: raise RuntimeError\n  except ToolError: print(1)\nexcept RuntimeError: print(2)",
    "try:\n  try: check(5)\n  except RuntimeError: print(1)\nexcept ToolError: print(2)",
    "try: check(5)\nexcept ToolError as e: print(type(e).__name__, e.__class__.__name__)",
    "try: check(5)\nexcept Exception as e: print(len(repr(e)), len(f'{e!r}'), [e], e.args)",
    "type = 'a'\ntry: check(5)\nexcept ToolError as e: print(e.__class__.__name__)",
    "try: None.strip()\nexcept Exception as e: print(e)\ntry: 'a'.get(1)\nexcept: print(2)",
]
REGEXES = [
    r"re.sub(r'([a-z])([A-Z])', r'\1_\2', 'camelCase'), re.sub(r'(\d)', r'$\1px\g<1>0', '5')",
    r"re.sub(',', r'\n\\\.\0', 'a,b'), re.sub('(?P<n>a)|b', r'[\g<n>]', 'ab')",
    r"re.findall(r'\w+$', 'a b\n'), re.findall('(?m)$', '\n'), re.findall('(?m:a$)', 'a\na\n')",
    r"re.findall('[^,]*', 'a,,b'), re.findall('(?:^|,)([^,]*)', ',a'), re.sub('.*', 'x', 'ab')",
    r"[(m['x'], m.groupdict(), m.group(0, 1), m) for m in re.finditer('(?P<x>a)?', 'a')]",
    r"re.findall(r'\b\w+', 'naïve', re.A), re.findall(r'(?a)[\d]', '٣3')",
    r"re.findall('(a) [ ]  # no\n b', 'a b', re.X), re.subn('a', 'b', 'aa'), re.compile('a', re.I)",
    r"sorted(['b1', 'a2'], key=lambda s: re.sub('[a-z]', '', s))",
]
DATES = [
    "for f in ['%m/%d/%Y', '%m/%d/%y']:\n"
    "  try: print(datetime.strptime('03/05/24', f))\n  except ValueError as e: print(e)",
    "for s in ['20240305', '2024-03-05T10', '2024-03-05 10:00:00.123456789+02', '2024-3-5']:\n"
    "  try: print(datetime.fromisoformat(s))\n  except ValueError as e: print(e)",
    "print(date.fromisoformat('20240305'), timedelta(0.5, hours=get(1) / 3), timedelta(get(1)))",
]


@pytest.mark.parametrize(
    "code",
    [
        *LAZY,
        *ERRORS,
        *(f"import re\nprint({one})" for one in REGEXES),
        *(f"from datetime import date, datetime, timedelta\n{one}" for one in DATES),
    ],
)
def test_it_prints_what_cpython_prints(run, code):
    outcome = run(code)
    assert (outcome.error, outcome.output) == (None, printed_by_cpython(code))


def test_a_generator_may_call_a_tool_through_a_method_of_an_earlier_script(run):
    run("class Shop:\n  def price(self, n): return get(n)\nshop = Shop()")
    assert run("prices = (shop.price(n) for n in [1, 2])\nsum(prices)").value == 11


def random_pattern(rng, depth=0):
    def part():
        if (kind := rng.random()) < 0.2 and depth < 2:
            return rng.choice(["(", "(?:"]) + random_pattern(rng, depth + 1) + ")"
        if kind < 0.4:
            return rng.choice(["^", "$", r"\b", "(?=a)", "(?!b)", "(?<=a)", "(?<!,)", r"\Z"])
        atom = rng.choice(["a", "b", ",", ".", r"\w", r"\s", "[^,]", "é", r"\W", "[$a]"])
        return atom + rng.choice(["", "", "*", "*", "+", "?", "*?", "{0,2}"])

    branches = range(rng.choice([1, 1, 2]))
    return "|".join("".join(part() for _ in range(rng.randint(1, 3))) for _ in branches)


def test_random_patterns_match_as_in_cpython(world):
    rng = random.Random(0)
    texts = ("".join(rng.choices("aab, é\n", k=rng.randint(0, 7))) for _ in range(300))
    cases = [(random_pattern(rng), one, int(rng.choice([0, 0, re.M, re.A]))) for one in texts]
    code = f"""import re
for pattern, text, flags in {cases}:
    p = re.compile(pattern, flags)
    spans = [found.span() for found in p.finditer(text)]
    print((pattern, text, spans, p.findall(text), p.split(text, 2), p.sub(r'<\\g<0>>', text)))
"""
    outcome = Session(world.orchestrator, limits=ScriptLimits(cpu_seconds=60)).run_sync(code)
    assert outcome.output.splitlines() == printed_by_cpython(code).splitlines()


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("try: 'a'.translate({})\nexcept Exception: pass", "lacks that method"),
        ("def f():\n  try: 'a'.translate({})\n  except: pass\ntry: f()\nexcept: pass", "lacks"),
        ("import re\ntry: re.match('a', 'a').lastindex\nexcept Exception: pass", "lacks"),
        ("try: check(5)\nexcept ToolError as e: e.code", "'ToolError' object has no attribute"),
        ("try: m = map(get, [1]); list(m)\nexcept Exception: pass", "cannot call a tool here"),
        ("ids = [1]\ng = (get(i) for i in ids)\nids.append(2)\nsum(g)", "changes 'ids'"),
        ("get(map(abs, [1]))", "Put list() around <map object>"),
        ("get([{1: 2}.keys()])", "Put list() around dict_keys([1])"),
        ("import re\nre.sub('a', r'\\2', 'a')", "invalid group reference 2"),
        ("import re\nre.purge()", "module 're' has no attribute 'purge'"),
        ("raise ToolError('mine')", "Error on line 1: ToolError: mine"),
    ],
)
def test_what_cannot_be_as_in_cpython_is_an_error_that_says_why(run, code, said):
    error = run(code).error
    assert said in f"{error.message} {error.suggestion}"


def test_a_tool_and_the_model_are_given_the_items_of_an_iterator():
    run = Session(Orchestrator([tool(lambda rows: rows, name="echo", read_only=True)])).run_sync
    outcome = run("pairs = zip('a', [1])\n[echo(pairs), echo({'n': (n for n in [2])}), zip([3])]")
    assert outcome.value == [[["a", 1]], {"n": [2]}, [[3]]]


def test_an_earlier_scripts_function_with_a_builtins_name_is_the_one_called(world, monkeypatch):
    session = Session(world.orchestrator)
    session.run_sync("def zip(city): return city[0]\ndef filter(rows, n): return rows[:n]")
    code = "code = zip('Oslo')\nfound = f'{code}{list(filter(rows, 1))}'\nfound"
    assert session.run_sync(f"rows = [1, 2]\n{code}").value == "O[1]"
    stored = session.dump()
    monkeypatch.setattr(_state, "MONTY", "a later one")  # so the variables are made anew
    assert Session.load(world.orchestrator, stored).run_sync("found").value == "O[1]"


def test_a_gathered_failure_is_shown_as_a_tool_error(run):
    outcome = run("await asyncio.gather(check(5), return_exceptions=True)")
    assert outcome.value == ["ToolError('5 is not there.')"]


@pytest.mark.usefixtures("on_the_loop")
@pytest.mark.parametrize(
    "code",
    [
        "for a, b in zip([1, 2], [3, 4]): print(get(a), get(b))",
        "rows = [get(1), get(2)]\nfor n, row_ in zip(reversed([3, 4]), rows): print(get(n), row_)",
        "get(1)\npairs = enumerate(n for n in [2, 3, 4])\nfor i, n in pairs: get(n)",
        "ids = (n + 1 for n in range(4))\nfor n in ids: get(n)",
        "rows = [(n, get(n)) for n in [1, 2]]\nfor n in (n + 2 for n, _ in rows): get(n)",
        "x = get(1)\npairs = ((n, x) for n in [2, 3, 4])\nfor n, _ in pairs: get(n)",
        "import re\nfor s in '1234': get(int(re.sub('x*', '', s)))",
        "from re import findall\nfor s in '1234': get(int(findall('.', s)[0]))",
        "import re\nre.sub('.', lambda m: str(get(int(m[0]))), '1234')",
        "from datetime import timedelta\nfor n in range(1, 5): get(timedelta(n).days)",
        "for n in range(1, 5):\n  try: get(n)\n  except Exception as e: print(type(e).__name__)",
        "for n in range(1, 5):\n  try: get(n)\n  except: pass",
    ],
)
@virtual
async def test_reads_still_overlap(code):
    world = World()
    assert (await Session(world.orchestrator).run(code)).ok
    assert (len(world.started), world.rounds) == (4, 1)
