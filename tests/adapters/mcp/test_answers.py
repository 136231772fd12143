"""What a host gets from `create_server`: blocks, output schemas and annotations."""

from contextlib import asynccontextmanager
from datetime import datetime

import pytest
from mcp import Client, types
from mcp.server import Server
from pydantic import BaseModel

from support.mcp_helpers import batch, body
from toolweave import Orchestrator, tool
from toolweave_adapters.mcp import create_server, load_tools

pytestmark = pytest.mark.anyio

TEXT = types.TextContent(text="two notes")
NOTE = types.EmbeddedResource(
    resource=types.TextResourceContents(uri="note://1", mime_type="text/plain", text="<milk>")
)
LINK = types.ResourceLink(name="note", uri="note://2", description="The second")
IMAGE = types.ImageContent(data="aGk=", mime_type="image/png")
BLOB = types.EmbeddedResource(
    resource=types.BlobResourceContents(uri="note://3", mime_type="image/png", blob="aG8=")
)
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@asynccontextmanager
async def in_front_of(*blocks, structured=None, trusted=True, **listed):
    hints = types.ToolAnnotations(open_world_hint=False, destructive_hint=False)

    async def list_tools(context, params):
        one = types.Tool(name="t", input_schema={"type": "object"}, annotations=hints, **listed)
        return types.ListToolsResult(tools=[one])

    async def call_tool(context, params):
        return types.CallToolResult(content=list(blocks), structured_content=structured)

    async with Client(Server("inner", on_list_tools=list_tools, on_call_tool=call_tool)) as inner:
        tools = await load_tools(inner, trusted=trusted, declare={"t": {"confirm": False}})
        async with Client(create_server(Orchestrator(tools)), mode="legacy") as host:
            yield host


async def listing(host):
    return {one.name: one for one in (await host.list_tools()).tools}


@pytest.mark.parametrize(
    "blocks", [[NOTE], [LINK], [BLOB], [IMAGE], [TEXT, TEXT], [LINK, IMAGE, TEXT, BLOB, NOTE]]
)
async def test_a_servers_blocks_pass_through_as_they_are(blocks):
    async with in_front_of(*blocks) as host:
        answer = await host.call_tool("t")
    assert (answer.content, answer.structured_content) == (blocks, None)


async def test_untrusted_blocks_keep_their_kind_and_all_their_text_is_marked():
    async with in_front_of(TEXT, NOTE, LINK, trusted=False, output_schema=COUNT) as host:
        listed, answer = (await listing(host))["t"], await host.call_tool("t")
    _, note, link = answer.content
    assert listed.output_schema is None and listed.annotations.destructive_hint
    assert "untrusted" in body(answer) and body(answer)["data"] == TEXT.text
    assert note.resource.uri == "note://1" and link == LINK
    assert '"untrusted"' in note.resource.text and "<" not in note.resource.text


async def test_a_long_resource_is_clipped():
    long = types.EmbeddedResource(resource=NOTE.resource.model_copy(update={"text": "x" * 90_000}))
    async with in_front_of(TEXT, long) as host:
        text, note = (await host.call_tool("t")).content
    assert text == TEXT and "clipped" in note.resource.text and len(note.resource.text) < 41_000


async def test_a_servers_schema_title_and_structured_content_pass_through_beside_its_blocks():
    async with in_front_of(LINK, structured={"n": 1}, output_schema=COUNT, title="Count") as host:
        listed, answer = (await listing(host))["t"], await host.call_tool("t")
        assert (
            body(await host.call_tool("run_batch", batch(("t", {}))))["data"][0]["data"]["n"] == 1
        )
    assert (listed.output_schema, listed.title) == (COUNT, "Count")
    assert listed.annotations.destructive_hint is False
    assert (answer.structured_content, body(answer), answer.content[1]) == (
        {"n": 1},
        {"n": 1},
        LINK,
    )


async def test_an_image_that_the_schema_promises_as_text_is_sent_as_promised():
    schema = {"type": "object", "properties": {"data": {"type": "string"}}}
    async with in_front_of(IMAGE, structured={"data": "aGk="}, output_schema=schema) as host:
        answer = await host.call_tool("t")
    assert (answer.structured_content, answer.content[1]) == ({"data": "aGk="}, IMAGE)


async def test_a_null_that_the_schema_calls_nullable_is_a_success():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "nullable": True}}}
    async with in_front_of(structured={"n": None}, output_schema=schema) as host:
        assert (await host.call_tool("t")).structured_content == {"n": None}


async def test_a_value_that_breaks_its_schema_still_reaches_the_model():
    async with in_front_of(structured={"n": "many"}, output_schema=COUNT) as host:
        note, value = (await host.call_tool("t")).content
    assert note.text.startswith("It ran") and value.text == '{"n":"many"}'


class Folder(BaseModel):
    name: str
    made: datetime = datetime(2027, 1, 2)
    inside: "list[Folder]" = []


async def test_own_tools_publish_the_schemas_of_their_records():
    def one(name: str) -> Folder:
        return Folder(name=name, inside=[Folder(name="b")])

    def many() -> list[Folder]:
        return [one("a")]

    def maybe() -> Folder | None:
        return None

    def text() -> str:
        return "{{call:1}}"

    def echo(text: str) -> dict:
        return {"text": text}

    def blocks() -> list:
        return ["a link", LINK]

    tools = [tool(fn, reads=[]) for fn in (one, many, maybe, text, echo, blocks)]
    async with Client(create_server(Orchestrator(tools)), mode="legacy") as host:
        listed = await listing(host)
        # The client checks each of these against the schema that it was given.
        long = await host.call_tool("one", {"name": "x" * 50_000})
        assert (await host.call_tool("many")).structured_content["result"][0]["name"] == "a"
        assert (await host.call_tool("maybe")).structured_content == {"result": None}
        assert (await host.call_tool("blocks")).content[1] == LINK
        echoed = await host.call_tool("echo", {"text": "{{call:1}}"})
    assert [name for name in listed if listed[name].output_schema] == ["one", "many", "maybe"]
    assert "date-time" not in str(listed["one"].output_schema)
    assert listed["one"].annotations.destructive_hint is False
    assert len(long.structured_content["name"]) == 50_000 and "clipped" in long.content[0].text
    assert echoed.structured_content == {"text": "{{call:1}}"}


async def test_a_host_can_call_with_the_parameter_names_that_it_was_shown():
    schema = {"type": "object", "properties": {"filter[a b]": {"type": "integer"}, "self": {}}}
    inner = tool(lambda **given: given, name="t", schema=schema, reads=[])
    async with Client(create_server(Orchestrator([inner]))) as client:
        tools = await load_tools(client, trusted=True)
        async with Client(create_server(Orchestrator(tools[:1]))) as host:
            shown = (await listing(host))["t"].input_schema["properties"]
            answer = await host.call_tool("t", dict.fromkeys(shown, 1))
    assert answer.structured_content == {"filter[a b]": 1, "self": 1}
