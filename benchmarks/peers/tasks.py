"""Whole tasks, from question to answer, beside pydantic-ai's loop.

    PYTHONPATH=benchmarks python -m peers.tasks [--data FOLDER] [--tokenizer tokenizer.json]

All latency is simulated, in virtual time. The model is a script that never errs, so this shows
what references and streaming can save, not whether a given model will use them. Without
references it needs a turn for each level of dependency, and writes the values out. Every turn is
charged for its whole prompt, with no cache. Both loops must make exactly the same tool calls,
and each call has the same seeded latency in both. With `--spread 0` all calls take equally long,
so a turn ends with its last call and streaming has nothing to save.
"""

import argparse
import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

from jsonschema_rs import is_valid

from peers.tasks_model import ANSWER, Count, Model, Speeds, VirtualLoop, compact, estimate
from toolweave import Call, Orchestrator, tool
from toolweave.lowlevel import AnyTool
from toolweave_adapters import OpenAIChat
from toolweave_adapters._common.definitions import portable
from toolweave_harness.bfcl import Function
from toolweave_harness.importers import ImportedPlan, read_bfcl, read_nestful, stand_ins

Script = list[list[Call]]
Ran = list[tuple[str, dict[str, Any]]]

VARIANTS = {
    "streaming": {"references": False, "stream": True},
    "references": {"references": True, "stream": False},
    "both": {"references": True, "stream": True},
}
PEER = "pydantic-ai"
# One task's time depends on its draw of latencies, so the tasks written here are repeated.
DRAWS = 20


@dataclass
class Task:
    """`tools` makes the task's tools, given their latency and a list to record their calls in."""

    group: str
    question: str
    calls: list[Call]
    tools: Callable[[float, Ran], list[AnyTool]]
    draw: int = 0


def admitting_its_gold_calls(function: Function, calls: list[Call]) -> Function:
    """A few gold calls do not meet their own schema. Those parameters are left open."""
    properties = dict(function.schema["properties"])
    required = function.schema.get("required", [])
    for call in (call for call in calls if call.name == function.name):
        assert isinstance(call.arguments, dict)
        required = [name for name in required if name in call.arguments]
        for name, value in call.arguments.items():
            known = name in properties
            if not known or not ("{{call:" in str(value) or is_valid(properties[name], value)):
                properties[name] = {}
    return replace(
        function, schema=function.schema | {"properties": properties, "required": required}
    )


def imported(group: str, plan: ImportedPlan) -> Task:
    plan.functions = [admitting_its_gold_calls(one, plan.calls) for one in plan.functions]

    def tools(latency: float, ran: Ran) -> list[AnyTool]:
        made = stand_ins(plan, latency=latency, on_call=lambda n, a: ran.append((portable(n), a)))
        return [tool(one, name=portable(one.name)) for one in made]

    calls = [replace(call, name=portable(call.name)) for call in plan.calls]
    return Task(group, plan.question, calls, tools)


def list_then_fetch(count: int, deep: bool, draw: int) -> Task:
    """A pull request's failed runs, and the log of each."""

    def tools(latency: float, ran: Ran) -> list[AnyTool]:
        def make(name: str, parameter: str, returns: Any, value: Any) -> AnyTool:
            async def run(**arguments: Any) -> Any:
                ran.append((name, arguments))
                await asyncio.sleep(latency)
                return value

            schema = {"type": "object", "properties": {parameter: {"type": "integer"}}}
            text = name.replace("_", " ").capitalize()
            return tool(run, name=name, description=text, schema=schema, returns=returns, reads=[])

        ids = {"type": "object", "properties": {"id": {"type": "integer"}}}
        runs = [{"id": 9_100_200 + n} for n in range(count)]
        log = "FAILED tests/test_money.py::test_refund - assert 10.0 == 9.99\n" * 5
        return [
            make("get_pull_request", "number", ids, {"id": 7_300_418}),
            make("list_failed_runs", "pull_id", {"type": "array", "items": ids}, runs),
            make("get_log", "run_id", {"type": "string"}, log),
        ]

    steps: list[tuple[str, dict[str, Any]]] = [
        ("get_pull_request", {"number": 18}),
        ("list_failed_runs", {"pull_id": "{{call:1:get_pull_request.id}}" if deep else 7_300_418}),
        ("get_log", {"run_id": f"{{{{call:{1 + deep}:list_failed_runs[each].id}}}}"}),
    ]
    calls = [Call(f"call_{n}", *step) for n, step in enumerate(steps[not deep :])]
    return Task(f"list, fetch each of {count}", "Why did the CI of PR 18 fail?", calls, tools, draw)


def tasks(data: Path) -> Iterator[Task]:
    if data.is_dir():
        nestful, bfcl = data / "nestful", data / "bfcl"
        for plan in read_nestful(
            nestful / "executable-data.json", nestful / "executable-spec.json"
        ):
            yield imported("NESTFUL", plan)
        for name in ("BFCL_v4_parallel.json", "BFCL_v4_parallel_multiple.json"):
            for plan in read_bfcl(bfcl / "possible_answer" / name, bfcl / name):
                yield imported("BFCL parallel", plan)
    else:
        print(f"{data} is absent, so NESTFUL and BFCL are left out.\n")
    for deep in (False, True):
        for count in (3, 10):
            yield from (list_then_fetch(count, deep, draw) for draw in range(DRAWS))


async def by_level(task: Task) -> Script:
    """The same work with values in place of references."""
    ran: Ran = []
    levels: dict[int, list[Call]] = defaultdict(list)
    loop = asyncio.get_running_loop()
    began = loop.time()

    def timed(one: AnyTool) -> AnyTool:
        async def run(**arguments: Any) -> Any:
            # Every call takes one second, so the second in which it starts is its level.
            calls = levels[round(loop.time() - began)]
            calls.append(Call(f"call_{len(ran)}", one.name, arguments))
            return await one(**arguments)

        return tool(run, **one.options)

    orchestrator = Orchestrator(map(timed, task.tools(1.0, ran)))
    results = await orchestrator.run(task.calls)
    assert all(result.ok for result in results), (task.question, list(results))
    return [levels[n] for n in sorted(levels)]


def uneven(one: AnyTool, task: Task, speeds: Speeds) -> AnyTool:
    async def run(**arguments: Any) -> Any:
        await asyncio.sleep(
            speeds.latency(compact([task.question, task.draw, one.name, arguments]))
        )
        return await one(**arguments)

    return tool(run, **one.options)


async def ours(
    task: Task, model: Model, tools: list[AnyTool], references: bool, stream: bool
) -> None:
    chat = OpenAIChat(Orchestrator(tools), references=references)
    run = await chat.run_agent(model, task.question, stream=stream)
    assert run.text == ANSWER


async def peer(task: Task, model: Model, tools: list[AnyTool]) -> None:
    from pydantic_ai import Agent, Tool, messages
    from pydantic_ai.models.function import AgentInfo, FunctionModel

    async def ask(history: list[messages.ModelMessage], info: AgentInfo) -> messages.ModelResponse:
        prompt = [
            compact(
                {
                    "name": t.name,
                    "description": t.description,
                    "parameters": t.parameters_json_schema,
                }
            )
            for t in info.function_tools
        ]
        for part in (part for message in history for part in message.parts):
            if isinstance(part, messages.ToolCallPart):
                prompt.append(part.tool_name + part.args_as_json_str())
            elif isinstance(part, messages.ToolReturnPart):
                prompt.append(part.model_response_str())
            elif isinstance(part, messages.UserPromptPart):
                prompt.append(str(part.content))
        calls: list[messages.ModelResponsePart] = [
            messages.ToolCallPart(call.name, compact(call.arguments), call.id)
            async for call in model.turn(prompt)
        ]
        return messages.ModelResponse(calls or [messages.TextPart(ANSWER)])

    offered = [Tool.from_schema(t.fn, t.name, t.description, dict(t.schema)) for t in tools]
    result = await Agent(FunctionModel(ask), tools=offered).run(task.question)
    assert result.output == ANSWER


async def measure(
    task: Task, levels: Script, speeds: Speeds, count: Count
) -> dict[str, list[float]]:
    """For each loop: turns, tokens read, tokens written and seconds."""
    loop = asyncio.get_running_loop()
    expected = sorted(compact([call.name, call.arguments]) for level in levels for call in level)
    figures = {}
    for name in (PEER, *VARIANTS):
        ran: Ran = []
        tools = [uneven(one, task, speeds) for one in task.tools(0, ran)]
        variant = VARIANTS.get(name)
        model = Model([task.calls] if variant and variant["references"] else levels, speeds, count)
        began = loop.time()
        await (ours(task, model, tools, **variant) if variant else peer(task, model, tools))
        assert sorted(map(compact, ran)) == expected, (name, ran, expected)
        figures[name] = [model.turns, model.read, model.written, loop.time() - began]
    return figures


def teaching_cost(task: Task, count: Count) -> tuple[int, int, int]:
    chat = OpenAIChat(Orchestrator(task.tools(0, [])))
    bare, taught = (
        sum(count(compact(one["function"])) for one in chat.tools(references=references))
        for references in (False, True)
    )
    return len(chat.orchestrator.tools), bare, taught


async def main(data: Path, speeds: Speeds, count: Count) -> None:
    groups: dict[str, list[dict[str, list[float]]]] = defaultdict(list)
    costs: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for task in tasks(data):
        levels = await by_level(task)
        depth = f"{len(levels)} level{'s' * (len(levels) > 1)}"
        groups[f"{task.group}, {depth}"].append(await measure(task, levels, speeds, count))
        costs[task.group.partition(" of ")[0]].append(teaching_cost(task, count))

    print(
        f"Simulated: {speeds.first_token} s to the first token, {speeds.reading:,.0f} tokens read "
        f"and {speeds.writing:.0f} written a second. Tool calls take {speeds.tool} s on average, "
        f"log-normal with sigma {speeds.spread} and seed {speeds.seed}, each as long in every "
        "loop. Means per task.\n"
    )
    print("| Tasks | Loop | Turns | Tokens read | Tokens written | Seconds | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for group, measured in sorted(groups.items()):
        baseline = fmean(figures[PEER][3] for figures in measured)
        for name in (PEER, *VARIANTS):
            turns, read, written, seconds = map(
                fmean, zip(*(f[name] for f in measured), strict=True)
            )
            label = f"{group} ({len(measured)})" if name == PEER else ""
            print(
                f"| {label} | {name} | {turns:.1f} | {read:,.0f} | {written:.0f} | {seconds:.2f} "
                f"| {baseline / seconds:.2f}x |"
            )
    lesson = count(Orchestrator([]).instructions)
    print(f"\nTokens of `.tools()`, of which the syntax lesson is {lesson}:\n")
    print("| Tasks | Tools | `references=False` | Default | Extra per tool, lesson aside |")
    print("|---|--:|--:|--:|--:|")
    for group, rows in costs.items():
        tools, bare, taught = map(fmean, zip(*rows, strict=True))
        extra = (taught - bare - lesson) / tools
        print(f"| {group} | {tools:.1f} | {bare:.0f} | {taught:.0f} | {extra:.0f} |")


def counter(file: str | None) -> Count:
    if file is None:
        print("Tokens are estimated from words, digits and marks; --tokenizer counts them.\n")
        return cache(estimate)
    tokenizer = import_module("tokenizers").Tokenizer.from_file(file).compile()
    return cache(lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids))


if __name__ == "__main__":
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    parser = argparse.ArgumentParser(description="Whole tasks beside pydantic-ai's loop.")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[3] / "shared" / "data")
    parser.add_argument("--tokenizer", help="a tokenizer.json; needs tokenizers 1.0")
    parser.add_argument("--first-token", type=float, default=0.8)
    parser.add_argument("--reading", type=float, default=10_000)
    parser.add_argument("--writing", type=float, default=80)
    parser.add_argument("--tool", type=float, default=0.4)
    parser.add_argument("--spread", type=float, default=1.0, help="sigma of the tools' latency")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    chosen = Speeds(
        given.first_token, given.reading, given.writing, given.tool, given.spread, given.seed
    )
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main(given.data, chosen, counter(given.tokenizer)))
