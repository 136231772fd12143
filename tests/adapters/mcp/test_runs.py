"""`run_script` from a server."""

import asyncio

import anyio
import pytest
from mcp import Client, types

from support.mcp_helpers import body, until
from toolweave import Orchestrator, tool
from toolweave_adapters.mcp import create_server

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["legacy", "auto"])
async def shop(request):
    log, asked = [], []

    @tool(reads="order:{id}")
    async def total(id: int) -> int:
        await anyio.sleep(0.01)
        return id * 10

    @tool(writes="refunds")
    async def refund(id: int) -> None:
        log.append(id)

    @tool(reads="refunds")
    async def refunded() -> list[int]:
        return list(log)

    async def elicit(context, params):
        asked.append(params.message)
        boxes = dict.fromkeys(
            params.requested_schema["properties"], '"id": 4' not in params.message
        )
        return types.ElicitResult(action="accept", content=boxes)

    server = create_server(Orchestrator([total, refund, refunded]), scripts=True)
    async with Client(server, mode=request.param, elicitation_callback=elicit) as host:
        yield host, asked


async def test_a_script_asks_at_each_write_and_keeps_its_place_among_requests(shop):
    host, asked = shop
    code = "for id in (1, 2, 3):\n    if total(id) > 10:\n        refund(id)\nprint('done')\n42"
    listed = {one.name: one for one in (await host.list_tools()).tools}
    progress = []

    async def note(done, total, message):
        progress.append(message)

    script, after = await asyncio.gather(
        host.call_tool("run_script", {"code": code}, progress_callback=note),
        host.call_tool("refunded"),
    )
    assert "def total(" in str(listed["run_script"].input_schema)
    assert body(script) == {"output": "done\n", "value": 42}
    assert (after.content[0].text, len(asked)) == ("[2,3]", 2)
    await until(lambda: len(progress) >= 5)
    assert sorted(progress) == ["refund started"] * 2 + ["total started"] * 3


async def test_a_denied_write_ends_the_script_with_what_took_effect(shop):
    host, _ = shop
    answer = await host.call_tool("run_script", {"code": "refund(3)\nrefund(4)\nrefund(5)"})
    assert answer.is_error and "denied" in answer.content[0].text
    assert (await host.call_tool("refunded")).content[0].text == "[3]"


async def test_scripts_share_no_variables_and_take_only_code(shop):
    host, _ = shop
    assert not (await host.call_tool("run_script", {"code": "secret = 1"})).is_error
    assert (await host.call_tool("run_script", {"code": "secret"})).is_error
    for arguments in (None, {"code": 1}, {"code": "1", "more": 2}):
        assert body(await host.call_tool("run_script", arguments))["error"] == "invalid_arguments"


async def test_scripts_that_name_no_write_run_side_by_side():
    both = asyncio.Barrier(2)

    @tool(read_only=True)
    async def meet() -> None:
        await both.wait()

    server = create_server(Orchestrator([meet, tool(lambda: None, name="wipe")]), scripts=True)
    async with Client(server) as host:
        with anyio.fail_after(30):
            scripts = (host.call_tool("run_script", {"code": "meet()"}) for _ in range(2))
            assert not any(one.is_error for one in await asyncio.gather(*scripts))
