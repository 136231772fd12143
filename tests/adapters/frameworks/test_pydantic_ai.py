"""pydantic-ai's retries, deferrals, barriers and hooks, beside the capability."""

import asyncio
import json
from contextlib import nullcontext

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolApproved,
    ToolDefinition,
    ToolReturn,
    capture_run_messages,
)
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.tools import ToolAnnotations
from typing_extensions import TypedDict

from support.frameworks import numbered, pydantic_model, pydantic_texts
from toolweave import Orchestrator, Verbatim
from toolweave_adapters._frameworks import feeder
from toolweave_adapters.pydantic_ai import Toolweave

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20), pytest.mark.filterwarnings("error")]

CHAIN = [("price", {}), ("pay", {"cents": "{{call:1.cents}}"})]


class Price(TypedDict):
    cents: int


def price() -> Price:
    return {"cents": 500}


def pay(ctx: RunContext[list], cents: int) -> str:
    ctx.deps.append(cents)
    return "paid"


def agent_of(calls, tools, *others, **options):
    options.setdefault("output_type", [str, DeferredToolRequests])
    return Agent(pydantic_model(calls), tools=tools, capabilities=[*others, Toolweave()], **options)


async def test_the_model_is_taught_references():
    seen = []
    await Agent(pydantic_model(CHAIN, seen), tools=[price, pay], capabilities=[Toolweave()]).run(
        "Go.", deps=[]
    )
    assert seen[0].instructions == Orchestrator.instructions
    assert seen[0].function_tools[0].description == "Returns {cents: integer}"
    cents = seen[0].function_tools[1].parameters_json_schema["properties"]["cents"]
    assert cents == {"anyOf": [{"type": "integer"}, {"type": "string"}]}


async def test_retries_reach_the_model_as_retries():
    def picky(cents: int) -> str:
        raise ModelRetry("Try less.")

    calls = [("price", {}), ("picky", {"cents": "{{call:1.cents}}"})]
    calls += [("pay", {"cents": "{{call:1}}"})]
    agent = Agent(
        pydantic_model(calls),
        tools=[price, picky, pay],
        capabilities=[Toolweave(declare={"picky": {"reads": []}})],
    )
    parts = (await agent.run("Go.", deps=[])).all_messages()[2].parts
    assert [part.outcome for part in parts] == ["success", "retried", "retried"]
    assert "Try less." in str(parts[1].content)


async def test_a_tool_return_keeps_its_extras_and_gives_its_value():
    def price() -> ToolReturn:
        return ToolReturn({"cents": 7}, metadata={"from": "list"})

    paid = []
    result = await agent_of(CHAIN, [price, pay]).run("Go.", deps=paid)
    assert result.all_messages()[2].parts[0].metadata == {"from": "list"}
    assert paid == [7]


def check(ctx, cents):
    if cents > 100 and not ctx.tool_call_approved:
        raise ApprovalRequired(metadata={"why": "large"})


def checked_pay(ctx: RunContext[list], cents: int) -> str:
    check(ctx, cents)
    return pay(ctx, cents)


@pytest.mark.parametrize(
    "tool",
    [Tool(checked_pay, name="pay"), Tool(pay, args_validator=check)],
    ids=["in the tool", "in its validator"],
)
@pytest.mark.parametrize("cents", [500, "{{call:1.cents}}"])
async def test_approval_asked_for_at_run_time(tool, cents):
    paid = []
    agent = agent_of(
        [("price", {}), ("pay", {"cents": cents}), ("pay", {"cents": 1})], [price, tool]
    )
    paused = await agent.run("Go.", deps=paid)
    assert [call.args_as_dict() for call in paused.output.approvals] == [{"cents": 500}]
    assert paused.output.metadata == {"c2": {"why": "large"}}
    assert paid == []
    results = DeferredToolResults(approvals={"c2": True})
    await agent.run(message_history=paused.all_messages(), deferred_tool_results=results, deps=paid)
    assert paid == [500]


async def test_approval_given_within_the_run():
    asked, paid = [], []

    def approve(ctx, requests):
        asked.extend(call.args_as_dict() for call in requests.approvals)
        return requests.build_results(approve_all=True)

    tools = [price, Tool(pay, requires_approval=True)]
    calls = [*CHAIN, ("pay", {"cents": 1})]
    await agent_of(calls, tools, HandleDeferredToolCalls(approve)).run("Go.", deps=paid)
    assert (asked, paid) == ([{"cents": 500}, {"cents": 1}], [500, 1])


async def test_an_approval_of_unresolved_text_runs_nothing():
    def note(ctx: RunContext[list], text: str) -> None:
        ctx.deps.append(text)

    notes, written = [], {"text": "{{call:1.cents}}!"}
    agent = agent_of(
        [("price", {}), ("note", written)], [price, Tool(note, requires_approval=True)]
    )
    history = (await agent.run("Go.", deps=notes)).all_messages()
    history[1].parts[1].args = written
    results = DeferredToolResults(approvals={"c2": True})
    result = await agent.run(message_history=history, deferred_tool_results=results, deps=notes)
    assert notes == [] and "written out" in pydantic_texts(result)[2]


async def test_a_sequential_tool_does_not_deadlock():
    paid = []
    calls = [*CHAIN, ("price", {}), ("pay", {"cents": "{{call:3.cents}}"})]
    await agent_of(calls, [Tool(price, sequential=True), pay]).run("Go.", deps=paid)
    assert paid == [500, 500]


@pytest.mark.parametrize("strategy", ["graceful", "exhaustive"])
async def test_a_reference_crosses_an_output_call(strategy):
    paid = []
    calls = [CHAIN[0], ("final_result", {"response": 1}), CHAIN[1]]
    agent = agent_of(calls, [price, pay], output_type=int, end_strategy=strategy)
    assert ((await agent.run("Go.", deps=paid)).output, paid) == (1, [500])


async def test_other_capabilities_see_each_call_once_and_resolved():
    seen = []

    class Watch(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            seen.append((call.args_as_dict(), args))
            return args

    await agent_of(CHAIN, [price, pay], Watch()).run("Go.", deps=[])
    assert seen == [({}, {}), ({"cents": 500}, {"cents": 500})]


async def test_a_call_kept_from_us_stops_the_writes_behind_it(monkeypatch):
    class Outer(AbstractCapability):
        get_ordering = Toolweave.get_ordering

        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            return "kept" if call.tool_name == "price" else await handler(args)

    monkeypatch.setattr(feeder, "ARRIVAL_TIMEOUT", 0.05)
    paid = []
    result = await agent_of(CHAIN, [price, pay], Outer()).run("Go.", deps=paid)
    assert paid == [] and "skipped" in pydantic_texts(result)[2]


async def test_streaming():
    async def stream(messages, info):
        if any(isinstance(message, ModelResponse) for message in messages):
            yield "Done."
            return
        for n, (id, name, arguments) in enumerate(numbered(CHAIN)):
            yield {n: DeltaToolCall(name, json.dumps(arguments), tool_call_id=id)}

    paid = []
    model = FunctionModel(stream_function=stream)
    agent = Agent(model, tools=[price, pay], capabilities=[Toolweave()])
    async with agent.run_stream("Go.", deps=paid) as result:
        assert await result.get_output() == "Done."
    assert paid == [500]


async def test_a_hidden_tool_can_be_declared():
    hidden = Tool(pay, prepare=lambda ctx, tool_def: None)
    capability = Toolweave(declare={"pay": {"writes": "till"}})
    agent = Agent(pydantic_model([CHAIN[0]]), tools=[price, hidden], capabilities=[capability])
    assert (await agent.run("Go.")).output == "Done."


@pytest.mark.parametrize("ticks", range(12))
async def test_a_cancelled_run_keeps_every_result_that_a_tool_gave(ticks):
    """Whichever moment the cancellation falls on, from the tool's last line on."""
    paid = asyncio.Event()

    async def pay() -> str:
        paid.set()
        return "paid"

    async def slow() -> None:
        await asyncio.sleep(10)

    with capture_run_messages() as history:
        run = asyncio.create_task(agent_of([("pay", {}), ("slow", {})], [pay, slow]).run("Go."))
    await paid.wait()
    for _ in range(ticks):
        await asyncio.sleep(0)
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert [part.content for part in history[2].parts] == ["paid"]


async def test_a_retry_among_undeclared_tools_skips_nothing():
    def look(n: int) -> int:
        if n == 2:
            raise ModelRetry("Try another.")
        return n

    result = await agent_of([("look", {"n": n}) for n in (1, 2, 3)], [look]).run("Go.")
    assert [one.outcome for one in result.all_messages()[2].parts] == [
        "success",
        "retried",
        "success",
    ]


@pytest.mark.parametrize("declare", [None, {"*": {"writes": "jobs"}}])
async def test_every_deferred_call_is_handed_out(declare):
    def start(n: int) -> str:
        raise CallDeferred

    outside = ExternalToolset([ToolDefinition(name="outside")])
    calls = [("price", {}), ("outside", {"n": "{{call:1.cents}}"}), ("start", {"n": 1})]
    agent = Agent(
        pydantic_model([*calls, ("start", {"n": 2}), ("outside", {})]),
        tools=[price, start],
        toolsets=[outside],
        output_type=[str, DeferredToolRequests],
        capabilities=[Toolweave(declare=declare)],
    )
    handed = {one.tool_call_id: one.args_as_dict() for one in (await agent.run("Go.")).output.calls}
    assert handed == {"c2": {"n": 500}, "c3": {"n": 1}, "c4": {"n": 2}, "c5": {}}


async def test_the_value_of_a_deferred_call_cannot_be_used():
    def price() -> dict:
        raise CallDeferred

    paid = []
    result = await agent_of(CHAIN, [price, pay]).run("Go.", deps=paid)
    assert (len(result.output.calls), paid) == (1, []) and "skipped" in pydantic_texts(result)[2]


@pytest.mark.parametrize("tools", [[], [price]])
async def test_a_finished_history_costs_no_request(tools):
    seen = []
    agent = Agent(pydantic_model([], seen), tools=tools, capabilities=[Toolweave()])
    history = [ModelRequest([UserPromptPart("Hi.")]), ModelResponse([TextPart("Old.")])]
    assert ((await agent.run(message_history=history)).output, seen) == ("Old.", [])


@pytest.mark.parametrize(("tools", "references"), [([], True), ([pay], False)])
async def test_there_is_no_lesson_without_tools_or_references(tools, references):
    seen = []
    for capabilities in ([], [Toolweave(references=references)]):
        history = [ModelRequest([UserPromptPart("Hi.")]), ModelResponse([TextPart("Old.")])]
        agent = Agent(pydantic_model([], seen), tools=tools, capabilities=capabilities)
        await agent.run("Go.", message_history=history)
    assert seen[1].instructions is None and seen[0].function_tools == seen[1].function_tools


@pytest.mark.parametrize("form", ["filtered", "dynamic", "overridden", "per run"])
async def test_a_tool_that_only_some_runs_have_can_be_declared(form):
    payments = FunctionToolset([pay])
    toolsets = {
        "filtered": [payments.filtered(lambda ctx, tool: ctx.deps is not None)],
        "dynamic": [lambda ctx: None if ctx.deps is None else payments],
        "overridden": [payments],
    }.get(form, [])
    declare = {"price": {"reads": []}, "pay": {"scopes": "billing"}}
    agent = Agent(
        pydantic_model(CHAIN),
        tools=[price],
        toolsets=toolsets,
        capabilities=[Toolweave(declare=declare)],
    )
    with agent.override(toolsets=[]) if form == "overridden" else nullcontext():
        assert "Unknown tool" in pydantic_texts(await agent.run("Go."))[2]
    result = await agent.run("Go.", deps=[], toolsets=[payments] * (form == "per run"))
    assert "permission_denied" in pydantic_texts(result)[2]


async def test_marks_count_behind_a_wrapper():
    def echo(text: Verbatim) -> str:
        return text

    toolsets = [FunctionToolset([echo]).prefixed("my")]
    agent = agent_of([("my_echo", {"text": "{{call:9}}"})], [], toolsets=toolsets)
    assert pydantic_texts(await agent.run("Go.")) == {1: "{{call:9}}"}


async def test_tools_annotated_as_read_only_overlap_undeclared(caplog):
    together = asyncio.Barrier(2)

    async def look() -> int:
        return await together.wait()

    annotated = Tool(look, annotations=ToolAnnotations(read_only=True))
    result = await agent_of([("look", {})] * 2, [annotated, Tool(price, sequential=True)]).run(
        "Go."
    )
    assert sorted(pydantic_texts(result).values()) == ["0", "1"] and not caplog.records


async def test_the_policy_sees_the_arguments_that_a_person_put_in():
    shared = Orchestrator(policy=lambda r: "deny" if r.arguments["cents"] > 100 else "allow")
    agent, paid = (
        Agent(
            pydantic_model([("pay", {"cents": 1})]),
            tools=[Tool(pay, requires_approval=True)],
            output_type=[str, DeferredToolRequests],
            capabilities=[Toolweave(orchestrator=shared)],
        ),
        [],
    )
    history = (await agent.run("Go.", deps=paid)).all_messages()
    results = DeferredToolResults(approvals={"c1": ToolApproved(override_args={"cents": 500})})
    result = await agent.run(message_history=history, deferred_tool_results=results, deps=paid)
    assert paid == [] and "permission_denied" in pydantic_texts(result)[1]


async def test_a_definition_that_changes_between_runs_is_shown_as_it_is_now():
    async def prepare(ctx, definition):
        definition.description = ctx.deps
        return definition

    def look(n: int) -> None: ...

    seen = []
    tools = [Tool(look, prepare=prepare)]
    agent = Agent(
        pydantic_model([("look", {"n": 1})], seen), tools=tools, capabilities=[Toolweave()]
    )
    for words in ("One.", "Two.", "Two."):
        await agent.run("Go.", deps=words)
        assert seen[-1].function_tools[0].description == words
