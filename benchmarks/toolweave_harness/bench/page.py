"""The report as one HTML file. It has no script and fetches nothing."""

from base64 import b64encode
from collections import defaultdict
from html import escape

from toolweave.lowlevel import shorten
from toolweave_harness.display import Table
from toolweave_harness.terminal import printable

from . import charts
from .capture import busy
from .measure import Example, Report
from .tables import duration, heading, notes, tables

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #111; background: #fff;
       max-width: 960px; margin: 1.2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.35rem; margin: 0 }
h2 { font-size: 1.05rem; margin: 1.3rem 0 .3rem }
p { margin: .3rem 0; color: #4a535c }
div { overflow-x: auto }
img { display: block }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #e6e9ec;
         text-align: left; vertical-align: top }
th, .number { white-space: nowrap }
.number { text-align: right }
.strong { font-weight: 600 }
</style>"""


def page(report: Report) -> str:
    data, example = report.data, report.example
    pictures = charts.draw(data["strategies"], report.samples, example)

    def picture(name: str, title: str, about: str = "") -> str:
        # As an image, an SVG can neither run a script nor clash with another's ids.
        source = f"data:image/svg+xml;base64,{b64encode(pictures[name]).decode()}"
        image = f'<div><img alt="{name}" src="{source}"></div>'
        return _tag("h2", title) + (about and _tag("p", about)) + image

    title, about = heading(data)
    parts = [_HEAD, _tag("title", title), _tag("h1", title), _tag("p", about)]
    parts.append(picture("comparison", "Comparison"))
    if example is not None:
        cut = len(example.results) > charts.MAX_CALLS
        part = f"{charts.MAX_CALLS} of its {len(example.results):,} calls." if cut else ""
        slow = f"Timeline of a slow batch (number {example.number}, at the graph's p95)"
        legend = "Solid arrows carry a value. Dashed ones keep conflicting calls in order."
        parts += picture("timeline", slow, part), picture("graph", "Its graph", legend)
        parts.append(_table(_calls(example)))
    parts.append(picture("distributions", "Latency distributions"))
    parts += map(_table, tables(data))
    parts += [_tag("h2", "Notes"), *lines] if (lines := [_tag("p", n) for n in notes(data)]) else []
    return "\n".join(parts) + "\n</html>\n"


def _tag(name: str, text: str, kind: str = "") -> str:
    opening = f'{name} class="{kind}"' if kind else name
    return f"<{opening}>{escape(printable(text))}</{name}>"


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str], strong: bool) -> str:
        shown = (_tag(tag, cell, "number" * (n in table.numeric)) for n, cell in enumerate(cells))
        return ('<tr class="strong">' if strong else "<tr>") + "".join(shown) + "</tr>"

    rows = [row("td", list(cells), n == table.strong) for n, cells in enumerate(table.rows)]
    body = "\n".join([row("th", list(table.head), False), *rows])
    return f"{_tag('h2', table.title)}<div><table>{body}</table></div>"


def _calls(example: Example) -> Table:
    reasons = defaultdict(list)
    for link in example.links:
        reasons[link.target].append(link)
    rows = []
    for index in charts.shown(example)[0]:
        step, result = example.batch.steps[index], example.results[index]
        arguments = [shorten(f"{name}={value}") for name, value in step.arguments.items()]
        arguments[4:] = ["…"] * (len(arguments) > 4)
        why = [f"{link.source + 1} ({link.reason})" for link in reasons[index][:3]]
        why += ["…"] * (len(reasons[index]) > 3)
        call = f"{shorten(step.tool)}({', '.join(arguments)})"
        outcome = shorten(result.error.code) if result.error else "ok"
        waited = duration(sum(result.waited.values()))
        rows.append([str(index + 1), call, duration(busy(result)), waited, "; ".join(why), outcome])
    return Table(
        "Its calls", ["", "call", "ran", "waited", "comes after", "result"], rows, (0, 2, 3)
    )
