"""The host's own code, written in ways that once defeated a rule."""

import asyncio
import contextvars
import functools
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field, SecretStr
from typing_extensions import TypeAliasType

from support.batches import calls, codes, sleeper, starts, together
from support.virtual_time import virtual
from toolweave import Context, Orchestrator, Quote, ToolError, Verbatim, tool

NO = {"confirm": False}


def one(fn, arguments, *earlier, **options):
    made = tool(fn, name="it", **{"reads": [], **options})
    give = tool(lambda x: x, name="give", reads=[])
    batch = calls(*(("give", {"x": value}) for value in earlier), ("it", arguments))
    return Orchestrator([made, give]).run_sync(batch)[-1]


@pytest.mark.parametrize("settings", [{}, {"concurrency": 4}])
def test_a_read_after_a_sync_write_is_not_served_from_the_cache(settings):
    cell = ["old"]
    get = tool(lambda: cell[0], name="get", reads="k", cache=60)
    put = tool(lambda: cell.insert(0, "new"), name="put", writes="k", **NO)
    results = Orchestrator([get, put], **settings).run_sync(calls("get", "put", "get"))
    assert [result.value for result in results] == ["old", None, "new"]


def test_callers_without_an_id_are_told_apart_and_not_written_out():
    class User:
        def __init__(self, name):
            self.name, self.token = name, "s3cret"

    @tool(reads=[], cache=60)
    async def me(context: Context):
        return context.caller.name

    orchestrator = Orchestrator([me])
    for name in map(str, range(50)):
        assert orchestrator.run_sync(calls("me", "nope"), caller=User(name))[0].value == name
    assert "s3cret" not in repr(anyio.run(orchestrator.journal.audit))


def test_a_wrapped_tool_keeps_its_options_and_its_validation():
    @tool(writes="k", scopes="pay", **NO)
    def refund(db: str, cents: int): ...

    class Counted:
        def __init__(self, fn):
            functools.update_wrapper(self, fn)

        def __call__(self, **arguments):
            return self.__wrapped__(**arguments)

    def plain(cents: int): ...

    logged = functools.wraps(refund)(lambda **arguments: refund(**arguments))
    for wrapped, arguments in [(logged, {"db": "x"}), (functools.partial(refund, "x"), {})]:
        batch = calls(("refund", {"cents": 1, **arguments}))
        assert codes(Orchestrator([wrapped]).run_sync(batch)) == ["permission_denied"]
    assert one(Counted(plain), {"cents": True}).error.code == "invalid_arguments"


def test_a_hook_cannot_be_misspelt_or_given_another_caller():
    def drop(env: str): ...

    with pytest.raises(TypeError, match="'evn' is not a parameter"):
        tool(drop, confirm=lambda evn: evn == "prod")
    open_schema = {"schema": {"type": "object"}, "confirm": lambda caller: caller != "admin"}
    assert one(lambda **_: 1, {"caller": "admin"}, **open_schema).error.code == "needs_approval"


@virtual
async def test_a_key_function_and_a_template_of_the_same_text_conflict():
    tools = [sleeper("t", writes="doc:{key}", **NO), sleeper("f", reads=lambda key: f"doc:{key}")]
    batch = calls(("t", {"key": "a/b"}), ("f", {"key": "a/b"}))
    assert starts(await Orchestrator(tools).run(batch)) == [0, 1]


Shell = TypeAliasType("Shell", Annotated[str, Quote(shlex.quote)])
Password = TypeAliasType("Password", SecretStr)
Hidden = TypeAliasType("Hidden", Context)


class Step(BaseModel):
    line: Shell
    template: Verbatim = ""


def test_marks_hold_through_aliases_containers_and_models():
    def run(first: Shell, rest: Sequence[Shell], step: Step, password: Password, context: Hidden):
        return [first, *rest, step.line, step.template]

    said = "ls {{call:1}}"
    step = {"line": said, "template": said}
    result = one(run, {"first": said, "rest": [said], "step": step, "password": "p"}, "a; b")
    assert result.value == ["ls 'a; b'"] * 3 + [said]
    assert tool(run).secrets == {"password"}
    assert "context" not in tool(run).parameters


@virtual
async def test_hooks_see_their_own_requests_context_behind_a_shared_read():
    role = contextvars.ContextVar("role")
    pay = sleeper("pay", writes=[], confirm=lambda: role.get() != "admin")
    orchestrator = Orchestrator([sleeper("read", reads=[], cache=60), pay])

    async def as_role(name):
        role.set(name)
        return await orchestrator.run(calls("read", ("pay", {"value": "{{call:1}}"})))

    results = await together(as_role("admin"), as_role("guest"))
    assert [codes(batch)[1] for batch in results] == ["ok", "needs_approval"]


def test_a_tool_that_says_denied_has_failed():
    def back_up():
        raise ToolError("The disk said no.", code="denied")

    tools = [tool(back_up, **NO), sleeper("delete")]
    results = Orchestrator(tools, approve=lambda request: True).run_sync(calls("back_up", "delete"))
    assert codes(results) == ["denied", "skipped"]


@pytest.mark.parametrize("retry_after", ["3", timedelta(seconds=3)])
@virtual
async def test_retry_after_as_people_pass_it(retry_after):
    async def busy():
        raise ToolError("busy", retry_after=retry_after)

    assert (await Orchestrator([tool(busy, reads=[])]).run(calls("busy")))[0].ended == 6


@virtual
async def test_a_caller_that_raises_hangs_nothing():
    class Broken:
        @property
        def id(self):
            raise RuntimeError("no session")

    orchestrator = Orchestrator([sleeper("w", writes="k", **NO), sleeper("r", reads="k", cache=1)])
    with anyio.fail_after(100):
        results = await orchestrator.run(calls("w", "r", "nope"), caller=Broken())
        assert codes(results) == ["ok", "tool_error", "unknown_tool"]
        assert codes(await orchestrator.run(calls("w"))) == ["ok"]


class Order(BaseModel):
    id: int


@virtual
async def test_a_pause_is_kept_when_a_write_ends_after_it_and_values_keep_their_types():
    @tool(writes="k", **NO)
    async def place() -> Order:
        await anyio.sleep(1)
        return Order(id=1)

    tools = [sleeper("r", reads=[]), place]
    orchestrator = Orchestrator(tools, policy=lambda r: "ask" if r.read_only else "allow")
    paused = await orchestrator.run(calls("r", "place"))
    assert [r.value for r in await orchestrator.resume(paused.id, {1: True})] == ["k", Order(id=1)]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_an_eager_task_factory():
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        orchestrator = Orchestrator(
            [sleeper("w", writes="k:{key}", **NO)],
            policy=lambda request: "deny" if request.position == 1 else "allow",
        )
        return await orchestrator.run(calls(*(("w", {"key": k, "seconds": 0}) for k in "abb")))

    assert codes(asyncio.run(main())) == ["permission_denied", "ok", "ok"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_run_sync_works_on_both_sides_of_a_fork():
    script = """
import os, sys
from toolweave import Call, Orchestrator, tool
orchestrator = Orchestrator([tool(lambda: 1, name="one", reads=[])])
orchestrator.run_sync([])
if os.fork():
    os.wait()
print(orchestrator.run_sync([Call("a", "one")])[0].value)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"1", b"1"]


def test_postponed_hints_may_name_local_types():
    class Local(BaseModel):
        n: int

    def use(x: "Local", items: Iterable[int]):
        return [x.n, items]

    assert one(use, {"x": {"n": "1"}, "items": [2]}).value == [1, [2]]


def test_properties_beside_a_union_in_a_raw_schema():
    schema = {
        "properties": {"note": {"type": "string"}},
        "oneOf": [{"properties": {"kind": {"const": k}}, "required": ["kind"]} for k in "ab"],
    }
    assert one(lambda **_: 1, {"note": "", "kind": "a"}, schema=schema).ok
    assert not one(lambda **_: 1, {"note": "", "kind": "c"}, schema=schema).ok


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: Decimal


def test_a_unions_error_is_that_of_the_branch_that_was_meant():
    def adopt(pet: Annotated[Cat | Dog, Field(discriminator="kind")]):
        return pet

    assert "pet.weight" in one(adopt, {"pet": {"weight": [], "kind": "dog"}}).error.message
    assert '"cat", "dog"' in one(adopt, {"pet": {"kind": "fox"}}).error.message
    as_text = {"pet": '{"kind": "dog", "weight": 0.12345678901234567890}'}
    assert one(adopt, as_text).value.weight == Decimal("0.12345678901234567890")


def test_keys_do_not_change_their_meaning():
    def take(days: dict[datetime, int] | None = None, sizes: dict[float, int] | None = None): ...

    assert not one(take, {"days": {"20270102": 1}}).ok
    assert not one(take, {"sizes": {"1": 1, "1.0": 2}}).ok
    assert one(take, {"days": {"2027-01-02T00:00": 1}, "sizes": {"1.5": 1}}).ok


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    to: Who\n        gets it.",
        "Parameters\n----------\nto : str\n    Who\n    gets it.",
        ":param to: Who\n    gets it.",
    ],
)
def test_a_docstring_loses_only_its_parameters(section):
    def send(to: str): ...

    send.__doc__ = f"Send mail.\n\n{section}\n\nNever call it twice."
    assert tool(send).description == "Send mail.\n\nNever call it twice."
    described = tool(send).schema["properties"]["to"]["description"]
    assert described.split()[:3] == ["Who", "gets", "it."]
