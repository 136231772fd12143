import asyncio
import html
import re
import subprocess
import sys
from base64 import b64decode
from xml.etree import ElementTree

import pytest

from support.collector import collecting, environment
from toolweave import Call, Limit, Orchestrator, tool

NAME = '"onload="x[/b]$\\frac{$&lt;\x1b[31m\u202e名'
ARGUMENT = "</td><script>document.title='taken'</script><img src=x>"


@pytest.fixture
def awkward(traffic, tmp_path):
    @tool(name=NAME, writes="doc:{text}", confirm=False, limit=Limit(rate=1, name="</p><i>api"))
    async def edit(text: str) -> str:
        await asyncio.sleep(0.5)
        return text

    calls = [Call("", NAME, {"text": text}) for text in (ARGUMENT, ARGUMENT, "{{call:2}}")]
    traffic(Orchestrator([edit]), [(0, calls)], values=True)
    file = tmp_path / "traffic.jsonl"
    # A tool cannot be registered under such a name, but a recording can say anything.
    file.write_text(file.read_text().replace("onload=", "<svg onload="))
    return file


def pictures(page):
    found = re.findall(r'alt="(\w+)" src="data:image/svg\+xml;base64,([^"]+)"', page)
    return {name: ElementTree.fromstring(b64decode(data)) for name, data in found}


def words(picture):
    return [text.text for text in picture.iter("{http://www.w3.org/2000/svg}text")]


def test_names_and_arguments_stay_text_in_a_browser(cli, awkward, program, tmp_path):
    assert cli(awkward, "--html", "report.html").exit_code == 0
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = [program("chromium"), *flags, f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>traffic.jsonl: 1 batch" in dom and ARGUMENT in html.unescape(dom)
    assert set(re.findall(r"<(\w+)", dom)) == {
        *("html", "head", "meta", "style", "title", "body", "h1", "h2", "p", "div", "img"),
        *("table", "tbody", "tr", "th", "td"),
    }
    assert dom.count("<img") == 4 and not re.search(r'(src|href)="(?!data:)', dom)
    drawn = pictures(dom)
    assert list(drawn) == ["comparison", "timeline", "graph", "distributions"]
    timeline = words(drawn["timeline"])
    assert {"waits for data", "waits for claims", "waits for rate", "critical path"} < {*timeline}
    assert any(word.startswith('1 "<svg onload="x[/b]$\\frac{$') for word in timeline)


def test_names_stay_text_in_a_terminal(cli, awkward):
    for output in (cli(awkward).stdout, cli(awkward, "--json").stdout):
        assert "</p><i>api" in output and "\x1b" not in output and "\u202e" not in output


@pytest.mark.parametrize("options", ["chain --calls 300", "diamond --calls 2000", "--latency 0"])
def test_extreme_batches_make_a_small_page(cli, tmp_path, options):
    small = ("--batches", 1, "--repeat", 1, "--only", "none", "--clock", "virtual")
    assert cli(*options.split(), *small, "--html", "report.html").exit_code == 0
    page = (tmp_path / "report.html").read_text()
    assert len(pictures(page)) == 4 and len(page) < 400_000


def test_the_terminal_report_labels_simulated_latency_and_the_wrong_outcome(cli):
    done = cli("--clock", "virtual")
    assert "Simulated latency" in done.stdout and "Trials: 16 of 16" in done.stderr
    assert re.search(r"all at once .* NO: \d+ of 60", done.stdout)
    assert re.search(r"graph .* \+0% +yes", done.stdout)


def test_trace_sends_the_graph_and_prints_its_link():
    with collecting() as collector:
        arguments = ["bench", "diamond", "--batches", "2", "--clock", "virtual", "--trace"]
        done = subprocess.run(
            [sys.executable, "-m", "toolweave_harness", *arguments],
            env=environment(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url),
            capture_output=True,
            text=True,
            check=True,
        )
    spans = collector.spans
    (trace,) = {span.trace_id.hex() for span in spans}
    assert f"/trace/{trace}" in done.stderr
    assert sum(span.name.startswith("execute_tool") for span in spans) == 12
