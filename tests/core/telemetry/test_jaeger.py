"""`toolweave run --trace` into a real Jaeger, read back through its query API and its page."""

import json
import re
import subprocess
import sys

import pytest

from support import jaeger

TOOLS = """
import asyncio
import time
from opentelemetry import trace
from toolweave import Limit, ToolError, tool

@tool(reads="order:{id}")
def get_order(id: int) -> dict:
    with trace.get_tracer("shop").start_as_current_span("SELECT orders"):
        time.sleep(0.05)
    return {"parcels": ["A", "B"]}

@tool(reads=[], limit=Limit(rate=1, per=0.8))
async def track(parcel: str) -> str:
    await asyncio.sleep(0.08)
    return "depot"

@tool(writes="note:", confirm=False)
async def add_note(text: str) -> None:
    await asyncio.sleep(0.05)

@tool(reads=[])
async def get_stock() -> int:
    raise ToolError("private words")
"""
CALLS = [
    {"name": "get_order", "arguments": {"id": 7}},
    {"name": "track", "arguments": {"parcel": "{{call:1.parcels[0]}}"}},
    {"name": "track", "arguments": {"parcel": "{{call:1.parcels[1]}}"}},
    {"name": "add_note", "arguments": {"text": "asked"}},
    {"name": "add_note", "arguments": {"text": "{{call:2}} {{call:3}}"}},
    {"name": "get_stock"},
]


@pytest.fixture(scope="module")
def server(program, free_port):
    with jaeger.running(program("jaeger-all-in-one"), free_port) as running:
        yield running


def link_printed_by(server, *words, cwd=None):
    command = [sys.executable, "-m", "toolweave_harness", *words, "--trace"]
    done = subprocess.run(
        command,
        input=json.dumps(CALLS),
        capture_output=True,
        text=True,
        cwd=cwd,
        env=server.environment,
    )
    found = re.search(rf"^Trace: ({server.page}/trace/[0-9a-f]{{32}})$", done.stderr, re.M)
    assert found, done.stderr
    return found[1]


@pytest.fixture(scope="module")
def link(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    (folder / "parcels.py").write_text(TOOLS)
    return link_printed_by(server, "run", "-", "--tools", "parcels", cwd=folder)


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def refers(span, kind):
    return {one["spanID"] for one in span["references"] if one["refType"] == kind}


def test_parents_links_errors_and_waits_survive_the_trip(server, link):
    spans = server.spans(link[-32:])
    named = {span["operationName"]: span for span in spans}
    calls = {
        tags(span)["toolweave.position"]: span
        for span in spans
        if span["operationName"].startswith("execute_tool ")
    }
    position = {span["spanID"]: number for number, span in calls.items()}
    batch = named["execute_batch"]

    assert refers(batch, "CHILD_OF") == {named["toolweave run"]["spanID"]}
    assert [refers(span, "CHILD_OF") for span in calls.values()] == [{batch["spanID"]}] * 6
    assert refers(named["SELECT orders"], "CHILD_OF") == {calls[1]["spanID"]}
    edges = {
        (position[source], target)
        for target, span in calls.items()
        for source in refers(span, "FOLLOWS_FROM")
    }
    assert edges == {(1, 2), (1, 3), (2, 5), (3, 5), (4, 5)}
    assert [number for number, span in calls.items() if tags(span).get("error")] == [6]
    assert tags(calls[6])["error.type"] == "tool_error"
    assert "private words" not in json.dumps(spans)
    assert tags(calls[3])["toolweave.wait.data"] >= 0.05
    assert tags(calls[3])["toolweave.wait.rate"] > 0.5
    assert tags(calls[2])["toolweave.wait.rate"] == 0
    assert tags(batch)["toolweave.critical_path"] == "1 get_order > 3 track > 5 add_note"
    assert re.search(r"track waited \d\.\d\d s for rate", tags(batch)["toolweave.batch.bottleneck"])
    assert named["wait for rate: track"]["duration"] > 500_000


def test_the_page_names_the_wait_without_a_click(server, link, program, tmp_path):
    server.spans(link[-32:])
    command = [program("chromium"), "--headless", "--no-sandbox", "--disable-gpu"]
    command += [f"--user-data-dir={tmp_path}", "--disable-background-networking"]
    command += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    command += ["--window-size=1400,600", "--virtual-time-budget=10000", "--dump-dom", link]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    rows = re.findall(r'class="endpoint-name">([^<]+)<', page)
    assert rows[:3] == ["toolweave run", "execute_batch", "execute_tool get_order"]
    assert "wait for rate: track" in rows


def test_the_demo_sends_only_its_graph_run_and_its_script(server):
    names = [span["operationName"] for span in server.spans(link_printed_by(server, "demo")[-32:])]
    assert names.count("execute_batch") == 1
    assert sum(name.startswith("execute_tool") for name in names) == 8 + 5
    assert "wait for approval: refund_order" in names
