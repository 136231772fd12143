"""The official filesystem, memory and git servers, as published."""

import asyncio
import json
import subprocess
from unicodedata import normalize

import pytest
from mcp import Client, StdioServerParameters, types

from support.mcp_helpers import UNASKED, call
from toolweave import Orchestrator
from toolweave_adapters.mcp import connect, load_tools

pytestmark = pytest.mark.anyio


def edit(path, old):
    return call("edit_file", path=str(path), edits=[{"oldText": old, "newText": old.upper()}])


def remember(name):
    entity = {"name": name, "entityType": "note", "observations": []}
    return call("create_entities", entities=[entity])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    for name in ("first", "second"):
        (folder / name).mkdir()
    return folder


@pytest.fixture(scope="module")
async def orchestrator(program, home):
    config = {
        "files": {
            "command": program("mcp-server-filesystem"),
            "args": [str(home / "first"), str(home / "second")],
            "env": {"HOME": str(home)},
        },
        "memory": {
            "command": program("mcp-server-memory"),
            "env": {"MEMORY_FILE_PATH": str(home / "memory.jsonl")},
        },
        "git": {"command": program("mcp-server-git"), "cwd": str(home / "first")},
    }
    ours = {"trusted": True, "declare": UNASKED}
    async with connect({name: entry | ours for name, entry in config.items()}) as tools:
        yield Orchestrator(tools)


def test_every_tool_is_declared(orchestrator, anyio_backend):
    assert len(orchestrator.tools) == 14 + 9 + 12
    for one in orchestrator.tools.values():
        keys = one.options.get("reads", one.options.get("writes"))
        assert callable(keys) or ":" not in keys, one.name
        assert not one.untrusted


async def test_400_batches_lose_no_edit_where_gather_does(orchestrator, home):
    file, graph = home / "first" / "race.txt", home / "memory.jsonl"
    calls = [edit(file, "one"), edit("race.txt", "two"), remember("a"), remember("b")]

    async def losses(trials, run):
        edits = entities = 0
        for _ in range(trials):
            file.write_text("one\ntwo\n")
            graph.write_text("")
            await run()
            edits += file.read_text() != "ONE\nTWO\n"
            entities += graph.read_text().count('"entity"') != 2
        return edits, entities

    def gather():
        direct = (orchestrator.tools[one.name](**one.arguments) for one in calls)
        return asyncio.gather(*direct, return_exceptions=True)

    assert await losses(400, lambda: orchestrator.run(calls)) == (0, 0)
    across = await losses(50, lambda: asyncio.gather(*(orchestrator.run([c]) for c in calls)))
    assert across == (0, 0)
    assert all(await losses(50, gather))


async def test_edits_of_different_files_overlap(orchestrator):
    calls = [edit("a.txt", "x"), edit("b.txt", "x"), remember("a"), edit("../second/a.txt", "x")]
    assert not orchestrator.plan(calls).graph.edges


@pytest.mark.parametrize(
    "spelling",
    [
        "né.txt",
        "./sub/../né.txt",
        "~/first/né.txt",
        "../first/né.txt",
        "link.txt",
        "elsewhere/../né.txt",
        normalize("NFD", "né.txt"),
    ],
)
async def test_each_spelling_that_the_server_takes_for_a_file_is_that_file(
    orchestrator, home, spelling
):
    file = home / "first" / "né.txt"
    file.write_text("one two")
    if not (home / "first" / "link.txt").exists():
        (home / "first" / "link.txt").symlink_to(file)
        (home / "first" / "elsewhere").symlink_to(home / "second")
    calls = [edit(file, "one"), edit(spelling, "two")]
    assert list(orchestrator.plan(calls).graph.edges) == [(1, 2)]
    await orchestrator.run(calls)
    assert file.read_text() == "ONE TWO"


async def test_a_write_waits_for_the_parent_that_create_directory_makes(orchestrator, home):
    calls = [
        call("create_directory", path="new/deep/er"),
        call("write_file", path="new/a.txt", content="hi"),
        call("move_file", source="new/a.txt", destination="../second/b.txt"),
        call("read_multiple_files", paths=[str(home / "second" / "b.txt")]),
    ]
    assert {(1, 2), (2, 3), (3, 4)} <= set(orchestrator.plan(calls).graph.edges)
    assert "\nhi\n" in (await orchestrator.run(calls))[3].value["content"]


async def test_an_image_reaches_the_model_once(orchestrator, home):
    (home / "first" / "dot.png").write_bytes(b"pixels" * 1000)
    [result] = await orchestrator.run([call("read_media_file", path="dot.png")])
    assert [(one.data, one.media_type) for one in result.media] == [(b"pixels" * 1000, "image/png")]
    assert len(result.json) < 200


async def test_references_read_the_memory_servers_structured_content(orchestrator, home):
    (home / "memory.jsonl").write_text("")
    results = await orchestrator.run(
        [
            remember("Ada"),
            call("read_graph"),
            call("write_file", path="who.txt", content="{{call:2.entities[0].name}}"),
        ]
    )
    assert json.loads(results[0].json).keys() == {"entities"}
    assert (home / "first" / "who.txt").read_text() == "Ada"


@pytest.mark.parametrize("spelling", ["{repo}", "{repo}/.git", "{repo.name}"])
async def test_git_commits_what_the_filesystem_server_wrote(orchestrator, home, spelling):
    repo = home / "first" / f"repo{len(spelling)}"
    subprocess.run(["git", "init", "-q", repo], check=True)
    path = spelling.format(repo=repo)
    calls = [
        call("write_file", path=str(repo / "a.txt"), content="hello"),
        call("git_add", repo_path=path, files=["a.txt"]),
        call("git_commit", repo_path=path, message="Greet"),
        call("git_show", repo_path=path, revision="HEAD:a.txt"),
    ]
    assert {(1, 2), (2, 3), (3, 4)} <= set(orchestrator.plan(calls).graph.edges)
    assert (await orchestrator.run(calls))[3].value == "hello"
    apart = [edit(home / "second" / "a.txt", "x"), call("git_status", repo_path=str(repo))]
    assert not orchestrator.plan(apart).graph.edges


async def test_declarations_need_trust_and_never_waive_approval(program, home):
    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=(home / "second").as_uri())])

    server = StdioServerParameters(command=program("mcp-server-filesystem"), args=[str(home)])
    two = [edit(home / "a", "x"), edit(home / "b", "x")]
    async with Client(server, list_roots_callback=roots) as client:
        doubted = Orchestrator(await load_tools(client, declare=UNASKED))
        assert doubted.plan(two).graph.edges
        asking = Orchestrator(await load_tools(client, trusted=True))
        assert len((await asking.run(two)).pending) == 2
        believed = Orchestrator(await load_tools(client, trusted=True, declare=UNASKED))
        assert not believed.plan(two).graph.edges
        # Roots can move the folder that a relative path starts from.
        assert believed.plan([edit("a", "x"), edit(home / "other", "x")]).graph.edges
