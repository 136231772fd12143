"""Every Python example in the manual runs, and every link in it leads somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from peers.durable_server import temporal_server
from support.provider import provider
from support.wires import CHAT

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL]
NEEDS = {"sandbox.md": "bwrap"}
SHOP = ["--tools", "toolweave_harness.shop:tools"]

RUNNER = """
import ast, asyncio, inspect, pathlib, sys

async def main():
    namespace = sys.modules["__main__"].__dict__
    for path in sorted(pathlib.Path().glob("block*.txt")):
        code = compile(path.read_text("utf-8"), path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, namespace)
        else:  # away from the loop, so that it may call run_sync or asyncio.run
            await asyncio.to_thread(eval, code, namespace)

asyncio.run(main())
"""


def blocks(page, language="python"):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def model(exchanges):
    """Tracks order 8842, refunds it, and says how that went."""
    if not exchanges:
        parcel = {"tracking_no": "{{call:1.tracking_no}}"}
        return [("a", "get_order", {"order_id": 8842}), ("b", "track", parcel)]
    if len(exchanges) == 2:
        return [("c", "refund", {"order_id": 8842})]
    tracked, refund = (exchange.answer for exchange in exchanges[1:])
    return f"{tracked['data']}: {refund.get('data') or refund['error']}"


def python(arguments, folder, typed="", **variables):
    """What the program prints. OpenAI's client in it reaches `model`, on loopback."""
    with provider(CHAT, model) as server:
        variables |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "test"}
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | variables,
            input=typed,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def temporal_address(program):
    with temporal_server(program("temporal")) as address:
        yield address


def as_one_file(page, folder):
    (folder / "shop.py").write_text("\n\n".join(blocks(page)), "utf-8")
    return ["shop.py"]


@pytest.mark.parametrize(("typed", "outcome"), [("y", "refunded"), ("", "denied")])
def test_the_readme_talks_to_a_real_client(typed, outcome, tmp_path):
    printed = python(as_one_file(README, tmp_path), tmp_path, typed + "\n")
    assert printed == f"Run refund {{'order_id': 8842}}? [y/N] T1 is lost: {outcome}\n"


def test_the_tutorial_prints_what_it_shows(tmp_path):
    def timeless(text):
        return re.sub(r"\d+\.\d s\b|[\d-]{10}T[\d:]{8}Z", "TIME", text)

    page = ROOT / "docs" / "tutorial.md"
    printed = python(as_one_file(page, tmp_path), tmp_path)
    assert timeless(printed) == timeless("".join(blocks(page, "text")))


@pytest.mark.parametrize(
    "page", [p for p in MANUAL if blocks(p) and p.stem != "tutorial"], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, program, request):
    if page.name in NEEDS:
        program(NEEDS[page.name])
    # No example may export to a collector that happens to be running here.
    variables = {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}
    if page.name == "redis.md":
        variables["REDIS_URL"] = request.getfixturevalue("redis_server").url
    if page.name == "temporal.md":
        variables["TEMPORAL_ADDRESS"] = request.getfixturevalue("temporal_address")
    for index, block in enumerate(blocks(page)):
        (tmp_path / f"block{index:02}.txt").write_text(block, "utf-8")
    python(["-c", RUNNER], tmp_path, **variables)


def test_the_sample_turn_runs(tmp_path):
    [turn] = blocks(ROOT / "docs" / "command-line.md", "json")
    printed = python(["-m", "toolweave_harness", "run", "-", *SHOP], tmp_path, turn)
    assert json.loads(json.loads(printed)[-1]["content"])["data"]["status"] == "shipped"


def test_the_sample_questions_are_scored(tmp_path):
    [questions] = blocks(ROOT / "docs" / "evaluation.md", "json")
    (tmp_path / "questions.jsonl").write_text(questions, "utf-8")
    no_calls = '{"id": "oslo", "calls": []}\n{"id": "fog", "calls": []}'
    command = ["eval", "questions.jsonl", "--predictions", "-", "--json", *SHOP]
    report = json.loads(python(["-m", "toolweave_harness", *command], tmp_path, no_calls))
    assert [answer["id"] for answer in report["wrong"]] == ["oslo"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert page == README or not path.startswith(".."), f"the site has no {path}"
        if anchor and target.parent.name != "api":  # `make docs` makes those, and checks them
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_being_run(page):
    languages = set(re.findall(r"^ *```(.*)", page.read_text("utf-8"), re.MULTILINE))
    assert languages <= {"", "json", "python", "sh", "text"}


def test_the_readme_and_the_site_list_every_page():
    readme, site = README.read_text("utf-8"), (ROOT / "mkdocs.yml").read_text("utf-8")
    names = [page.name for page in MANUAL if page.name != "index.md"]
    assert [name for name in names if f"docs/{name}" not in readme or f" {name}" not in site] == []
