"""What an install gives. It asks the package index, so only `make test-install` runs this."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.collector import collecting, environment

ROOT = Path(__file__).parents[2]


def uv(*words, input=None):
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, words)]
    return subprocess.check_output(command, input=input, text=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An environment with the built wheel and no extra."""
    folder = tmp_path_factory.mktemp("plain")
    uv("venv", "--python", sys.executable, folder)
    options = ["--python", folder, "--constraint", ROOT / "constraints.txt"]
    uv("pip", "install", *options, "--refresh-package", "toolweave", ROOT)
    return folder


@pytest.fixture
def toolweave(plain, tmp_path):
    def run(*words, status=0, **variables):
        variables = environment(**variables, PYTHONPATH="", COLUMNS="200")
        command = [plain / "bin" / "toolweave", *words]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_a_plain_install_is_under_80_mb(plain):
    files = [f for f in plain.rglob("*") if f.is_file() and not f.is_symlink()]
    assert 10e6 < sum(file.stat().st_size for file in files if file.suffix != ".pyc") < 80e6


def test_it_runs_the_demo_and_sends_its_trace(toolweave):
    with collecting() as collector:
        toolweave("demo", "--trace", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    assert "execute_tool refund_order" in [span.name for span in collector.spans]


def test_it_runs_the_command_line(toolweave, tmp_path):
    (tmp_path / "turn.json").write_text(toolweave("demo", "--calls").stdout)
    tools = ["--tools", "toolweave_harness.shop:tools"]
    assert "waits for" in toolweave("plan", "turn.json", *tools).stdout
    ran = toolweave("run", "turn.json", *tools, "--yes", "--journal", "shop.db")
    assert len(json.loads(ran.stdout)) == 8
    assert "refund_order" in toolweave("audit", "shop.db").stdout
    assert "in 5 tools" in toolweave("lint", tools[1]).stdout
    assert "unsafe_calls_blocked" in json.loads(toolweave("eval", "--safety", "--json").stdout)
    assert "graph" in toolweave("bench", "--clock", "virtual", "--batches", "2").stdout


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        ("bench --html report.html", "report"),
        ("serve --tools toolweave_harness.shop:tools", "mcp"),
        ("worker --tools toolweave_harness.shop:tools", "temporal"),
    ],
)
def test_a_missing_extra_is_named(toolweave, words, extra):
    complaint = toolweave(*words.split(), status=2).stderr
    assert f"toolweave[{extra}]" in complaint and "Trials" not in complaint


@pytest.mark.parametrize(
    ("framework", "extras"),
    [
        ("google-adk", "check,mcp,openapi,redis,report,scripts,temporal"),
        # These two ask for an older MCP SDK than our adapter can work with.
        ("crewai", "check,openapi,redis,report,scripts,temporal"),
        ("strands-agents", "check,openapi,redis,report,scripts,temporal"),
    ],
)
def test_a_framework_beside_toolweave_keeps_its_newest_version(framework, extras):
    def chosen(*requirements):
        options = ["--python", sys.executable, "--no-annotate", "--no-header"]
        pins = uv("pip", "compile", "-", *options, input="\n".join(requirements))
        return re.search(rf"^{framework}==(.+)$", pins, re.MULTILINE)[1]

    # toolweave goes first, so that in a conflict it is the framework that has to give way.
    assert chosen(f"toolweave[{extras}] @ {ROOT.as_uri()}", framework) == chosen(framework)
