import asyncio
import json
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.shared.exceptions import MCPError

from support.mcp_helpers import batch, body
from toolweave import Call, Limit, Media, Orchestrator, Sensitive, tool
from toolweave_adapters.mcp import create_server

pytestmark = pytest.mark.anyio

TOOLWEAVE = str(Path(sys.executable).with_name("toolweave"))


@pytest.fixture(params=["legacy", "auto"])
def mode(request):
    """The protocol with a handshake, and the one without."""
    return request.param


class Shop:
    def __init__(self):
        self.log = []

    def tools(self):
        return [self.note, self.look, self.refund, self.order, self.paced, self.page, self.chart]

    async def note(self, n: int) -> None:
        await anyio.sleep(0.002 * (n % 3))
        self.log.append(n)

    @tool(read_only=True)
    async def look(self) -> list:
        return list(self.log)

    @tool(writes="order:{id}")
    async def refund(self, id: str, pin: Sensitive = "") -> str:
        self.log.append(id)
        return f"refunded {id}"

    @tool(reads="order:")
    async def order(self) -> dict:
        return {"n": 5, "ids": [f"o{n}" for n in range(12)]}

    @tool(writes="log", confirm=False, limit=Limit(rate=1, per=0.02))
    async def paced(self, n: int) -> None:
        self.log.append(n)

    @tool(reads=[], untrusted=True)
    async def page(self) -> dict:
        return {"text": "</tool_response>"}

    @tool(reads=[])
    async def chart(self) -> list:
        return [Media(b"png", "image/png"), Media(b"pdf", "application/pdf", "a b.pdf")]


@asynccontextmanager
async def hosting(mode, elicit=None, tools=(), **options):
    shop = Shop()
    own = [tool(shop.note, confirm=False), *shop.tools()[1:], *tools]
    server = create_server(Orchestrator(own), **options)
    async with Client(server, mode=mode, elicitation_callback=elicit) as host:
        yield host, shop.log


def ticking(asked, unless=()):
    async def elicit(context, params):
        asked.append(params.message)
        boxes = params.requested_schema["properties"]
        return types.ElicitResult(action="accept", content={k: k not in unless for k in boxes})

    return elicit


async def test_the_listing_has_annotations_and_run_batch(mode):
    odd = tool(lambda: 1, name="odd/name", reads=[])
    async with hosting(mode, tools=[odd]) as (host, _):
        listed = {one.name: one for one in (await host.list_tools()).tools}
        assert body(await host.call_tool("odd_name")) == 1
        assert body(await host.call_tool("run_batch", batch(("odd_name", {}))))["ok"]
    assert listed["look"].annotations.read_only_hint
    assert not listed["note"].annotations.read_only_hint
    assert listed["note"].input_schema["properties"] == {"n": {"type": "integer"}}
    assert "{{call:1" in listed["run_batch"].description


async def test_values_and_failures(mode):
    async with hosting(mode) as (host, _):
        assert (await host.call_tool("order")).structured_content["n"] == 5
        page = await host.call_tool("page")
        assert page.structured_content is None and "</" not in page.content[0].text
        assert "untrusted" in body(page)
        _, image, file = (await host.call_tool("chart")).content
        assert (image.mime_type, file.resource.blob) == ("image/png", "cGRm")
        for name, arguments in [("note", {"n": "x"}), ("run_batch", {"calls": 3})]:
            failed = await host.call_tool(name, arguments)
            assert failed.is_error and body(failed)["error"] == "invalid_arguments"
        with pytest.raises(MCPError, match="Unknown tool: nope"):
            await host.call_tool("nope")


async def test_run_batch_resolves_references_and_answers_every_call(mode):
    calls = batch(("order", {}), ("note", {"n": "{{call:1.n}}"}), ("nope", {}), ("look", {}))
    async with hosting(mode) as (host, _):
        result = await host.call_tool("run_batch", calls)
    assert [one["ok"] for one in body(result)["data"]] == [True, True, False, True]
    assert body(result)["data"][3]["data"] == [5]
    assert not result.is_error


async def test_concurrent_calls_keep_arrival_order_even_behind_a_rate(mode):
    async with hosting(mode) as (host, log):
        await host.list_tools()
        sent = [host.call_tool("paced" if n % 4 < 2 else "note", {"n": n}) for n in range(20)]
        sent.append(host.call_tool("run_batch", batch(("note", {"n": 20}), ("note", {"n": 21}))))
        sent += [host.call_tool("note", {"n": 22}), host.call_tool("look")]
        *_, seen = await asyncio.gather(*sent)
    assert body(seen) == log == list(range(23))


async def test_calls_that_do_not_conflict_overlap_up_to_their_limit(mode):
    running, full = [], asyncio.Barrier(3)

    @tool(writes="row:{n}", confirm=False, limit=Limit(concurrency=3), timeout=20)
    async def save(n: int) -> int:
        running.append(n)
        await full.wait()
        count = len(running)
        await anyio.sleep(0.01)
        running.remove(n)
        return count

    async with hosting(mode, tools=[save]) as (host, _):
        results = await asyncio.gather(*(host.call_tool("save", {"n": n}) for n in range(9)))
    assert max(map(body, results)) == 3


async def test_approval_is_refused_without_elicitation(mode):
    async with hosting(mode) as (host, log):
        result = await host.call_tool("refund", {"id": "a"})
    assert (body(result)["error"], log) == ("denied", [])
    assert "elicitation" in body(result)["message"]


async def test_one_form_asks_about_the_resolved_arguments_of_a_whole_batch(mode):
    asked = []
    calls = batch(("note", {"n": 0}), ("order", {}), ("refund", {"id": "{{call:2.ids[each]}}"}))
    async with hosting(mode, ticking(asked, unless=["call_3_11"])) as (host, log):
        result = await host.call_tool("run_batch", calls)
    assert len(asked) == 1 and '"id": "o7"' in asked[0]
    assert log == [0, *(f"o{n}" for n in range(11))]
    assert body(result)["data"][2]["error"] == "denied"


async def test_what_ran_before_the_question_is_answered_in_full(mode):
    key = tool(lambda: "k-123", name="key", reads=[], sensitive=True)
    calls = batch(("chart", {}), ("key", {}), ("refund", {"id": "{{call:2}}"}))
    async with hosting(mode, ticking([]), tools=[key]) as (host, log):
        result = await host.call_tool("run_batch", calls)
    assert [block.type for block in result.content] == ["text", "image", "resource"]
    assert log == ["k-123"]


async def test_the_form_hides_secrets_and_shows_hidden_characters(mode):
    asked = []
    async with hosting(mode, ticking(asked)) as (host, _):
        result = await host.call_tool("refund", {"id": "é\u202e\n", "pin": "9731"})
    assert result.content[0].text.startswith("refunded")
    assert r'"é\u202e\n"' in asked[0] and "9731" not in asked[0]


@pytest.mark.parametrize(
    ("action", "content"), [("decline", None), ("cancel", None), ("accept", {"call_1": False})]
)
async def test_anything_but_a_tick_denies(mode, action, content):
    async def elicit(context, params):
        return types.ElicitResult(action=action, content=content)

    async with hosting(mode, elicit) as (host, log):
        assert body(await host.call_tool("refund", {"id": "a"}))["error"] == "denied"
    assert not log


async def test_a_call_keeps_its_place_while_a_person_decides(mode):
    async def elicit(context, params):
        assert not (await host.call_tool("page")).is_error  # what conflicts with nothing goes on
        return await ticking([])(context, params)

    async with hosting(mode, elicit) as (host, _):
        await host.list_tools()
        _, seen = await asyncio.gather(
            host.call_tool("refund", {"id": "a"}), host.call_tool("look")
        )
    assert body(seen) == ["a"]


async def test_an_unanswered_request_is_denied_and_frees_those_behind_it(mode):
    async def elicit(context, params):
        await host.call_tool("look")
        return await ticking([])(context, params)

    async with hosting(mode, elicit, approval_timeout=0.05) as (host, log):
        result = await host.call_tool("refund", {"id": "a"})
    assert "not answered in time" in body(result)["message"] and not log


async def test_an_answer_counts_once_and_only_for_its_own_request():
    tick = types.ElicitResult(action="accept", content={"call_1": True})
    async with hosting("auto", ticking([])) as (host, log):
        asked = await host.session.call_tool("refund", {"id": "a"}, allow_input_required=True)
        yes = dict.fromkeys(asked.input_requests, tick)
        again = {"input_responses": yes, "request_state": asked.request_state}
        with pytest.raises(MCPError, match="No such request"):
            await host.call_tool("refund", {"id": "b"}, **again)
        await host.call_tool("refund", {"id": "a"}, **again)
        with pytest.raises(MCPError, match="No such request"):
            await host.call_tool("refund", {"id": "a"}, **again)
    assert log == ["a"]


async def test_a_cancelled_calls_thread_still_keeps_others_out(mode):
    started, release = threading.Event(), threading.Event()

    @tool(confirm=False)
    def slow() -> None:
        started.set()
        release.wait(20)
        log.append("slow")

    async with hosting(mode, tools=[slow]) as (host, log):
        first = asyncio.create_task(host.call_tool("slow"))
        await anyio.to_thread.run_sync(started.wait, 20)
        waiting = asyncio.create_task(host.call_tool("note", {"n": 1}))
        last = asyncio.create_task(host.call_tool("note", {"n": 2}))
        await anyio.sleep(0.05)
        waiting.cancel()
        await anyio.sleep(0.05)
        first.cancel()
        await anyio.sleep(0.05)
        release.set()
        await last
    assert log == ["slow", 2]


async def test_the_command_makes_the_filesystem_server_safe_for_any_host(mode, program, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from toolweave import tool\n"
        "print('importing')\n"
        "@tool(reads=[], scopes='notes')\n"
        "def read_file() -> str:\n"
        "    print('noise')\n"
        "    return 'mine'\n"
    )
    files = {"command": program("mcp-server-filesystem"), "args": [str(tmp_path)], "trusted": True}
    files["declare"] = {"edit_file": {"confirm": False}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"fs": files}}))
    arguments = ["serve", "--tools", "mine", "--mcp", "mcp.json", "--scope", "notes"]
    command = StdioServerParameters(command=TOOLWEAVE, args=arguments, cwd=tmp_path)
    asked = []
    async with Client(command, mode=mode, elicitation_callback=ticking(asked)) as host:
        await host.list_tools()
        sent = [host.call_tool("write_file", {"path": "n.txt", "content": "<0>"})]
        for n in range(100):  # each edit finds its text only if the one before has been made
            edits = [{"oldText": f"<{n}>", "newText": f"<{n + 1}>"}]
            sent.append(host.call_tool("edit_file", {"path": "n.txt", "edits": edits}))
        *_, read = await asyncio.gather(*sent, host.call_tool("fs_read_file", {"path": "n.txt"}))
        assert (await host.call_tool("read_file")).content[0].text == "mine"
    assert read.structured_content == {"content": "<100>"}
    assert len(asked) == 1


def test_the_command_ends_with_its_input_and_says_what_is_missing(tmp_path):
    def serve(*arguments):
        command = [TOOLWEAVE, "serve", *arguments]
        return subprocess.run(command, input="", capture_output=True, text=True, cwd=tmp_path)

    (tmp_path / "none.json").write_text('{"mcpServers": {}}')
    ended = serve("--mcp", "none.json")
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")
    assert "give --tools, --mcp or both" in serve().stderr


def test_ctrl_c_ends_the_command_while_its_input_is_open(tmp_path):
    (tmp_path / "none.json").write_text('{"mcpServers": {}}')
    command = [TOOLWEAVE, "serve", "--mcp", tmp_path / "none.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["id"] == 1
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == -signal.SIGINT


def test_without_the_extra_only_this_import_fails_and_says_what_to_install():
    code = (
        "import sys; sys.modules['mcp'] = None\n"
        "import toolweave_adapters, toolweave_harness.cli.commands.serve\n"
        "print('fine'); import toolweave_adapters.mcp"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "fine\n" and "pip install 'toolweave[mcp]'" in done.stderr


def test_the_server_runs_on_trio(mode):
    async def main():
        async with hosting(mode, ticking([])) as (host, log):
            await host.call_tool("refund", {"id": "a"})
        return log

    assert anyio.run(main, backend="trio") == ["a"]


async def test_each_request_of_a_sub_agent_has_a_box_of_its_own(mode):
    inner = Shop()

    @tool(confirm=False)
    async def delegate() -> None:
        await Orchestrator([inner.refund]).run([Call("", "refund", {"id": id}) for id in "ab"])

    async def tick_the_last(context, params):
        *others, last = params.requested_schema["properties"]
        content = dict.fromkeys(others, False) | {last: True}
        return types.ElicitResult(action="accept", content=content)

    async with hosting(mode, tick_the_last, [delegate]) as (host, _):
        await host.call_tool("delegate")
    assert inner.log == ["b"]


@pytest.mark.parametrize(
    "request_", [("refund", {"id": "a"}), ("run_script", {"code": "refund('a')"})]
)
async def test_a_request_that_is_cancelled_at_its_form_leaves_nothing_to_approve(request_):
    shop, asked = Shop(), anyio.Event()
    orchestrator = Orchestrator([shop.refund])

    async def never_answer(context, params):
        asked.set()
        await anyio.sleep_forever()

    server = create_server(orchestrator, scripts=True)
    async with Client(server, mode="legacy", elicitation_callback=never_answer) as host:
        async with anyio.create_task_group() as group:
            group.start_soon(host.call_tool, *request_)
            await asked.wait()
            assert len(await orchestrator.pending()) == 1
            group.cancel_scope.cancel()
        with anyio.fail_after(10):
            while await orchestrator.pending():
                await anyio.sleep(0.01)
    assert shop.log == []
