import functools
import pydoc

import pytest

from toolweave import Cache, Context, Limit, ToolOptions, tool
from toolweave_adapters.sandbox import Workers


def shell(command: str): ...


async def decide(command): ...


WRONG = {
    "name": [5],
    "description": [["text"]],
    "schema": ['{"type": "object"}'],
    "returns": [str],
    "reads": [True, [1], b"k", {"k": 1}, decide],
    "writes": [True, False],
    "uses": [1],
    "read_only": ["false", 1, decide, functools.partial(decide)],
    "root": [5],
    "confirm": ["never", 0, decide],
    "confirm_untrusted": ["no", None],
    "failed": [True, decide],
    "precondition": [shell],
    "idempotent": ["no", shell],
    "timeout": ["5", True],
    "retries": [1.5, True, "2"],
    "hedge": [True],
    "cache": ["60", Cache],
    "limit": [0, [Limit(rate=1), 5], {"rate": 1}],
    "thread": [True],
    "sandbox": [True, Workers],
    "scopes": [None, [1], {"admin": False}],
    "tags": [5],
    "untrusted": ["no"],
    "sensitive": [shell],
    "marks": [["command"], {"command": "verbatim"}],
}


@pytest.mark.parametrize("option", ToolOptions.__annotations__)
def test_an_option_refuses_the_wrong_type_and_is_in_the_help(option):
    for value in WRONG[option]:
        with pytest.raises(TypeError, match=f"{option}= takes"):
            tool(shell, **{option: value})
    assert f"  {option}: " in pydoc.render_doc(tool)


def test_an_iterator_of_keys_survives_a_copy():
    made = tool(tool(shell, scopes=iter(["admin"])), timeout=1)
    assert made.scopes == {"admin"}


def test_read_only_as_a_function():
    made = tool(shell, writes="repo:", read_only=lambda command: command == "git status")
    assert (made.read_only, made.confirm, made.confirm_reads) == (False, True, False)
    assert made.read_only_if({"command": "git status"}, None, None)
    assert not made.read_only_if({"command": "git commit"}, None, None)
    with pytest.raises(ValueError, match="say what it writes"):
        tool(shell, reads="repo:", read_only=lambda command: True)
    hidden = tool(shell, read_only=lambda command: decide(command))
    with pytest.raises(TypeError, match="coroutine"):
        hidden.read_only_if({"command": "git commit"}, None, None)


def test_only_args_takes_the_whole_mapping():
    assert tool(shell, confirm=lambda args: args["command"] == "rm").confirm(
        {"command": "rm"}, 0, 0
    )
    with pytest.raises(TypeError, match="call it 'args'"):
        tool(shell, confirm=lambda ctx: True)


def test_a_typed_context_is_hidden():
    def whoami(context: Context[dict[str, int]]): ...

    assert tool(whoami).schema["properties"] == {}
