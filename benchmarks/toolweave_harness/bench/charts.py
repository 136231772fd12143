"""The report's pictures, as SVG."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter

from toolweave import Result
from toolweave.lowlevel import shorten
from toolweave_harness.terminal import printable

from .figures import critical_path
from .measure import Example
from .tables import duration

MAX_CALLS = 40

# Okabe and Ito's palette, which stays distinct with the common kinds of colour blindness.
_RUNNING, _CRITICAL, _FAILED, _GREY = "#0072b2", "#111111", "#d55e00", "#8a939c"
_CAUSES = {
    "data": "#a9d8f2",
    "claims": "#f0c36b",
    "turn": "#cfd4d9",
    "approval": "#cc79a7",
    "rate": "#66c5ab",
    "slots": "#f0e442",
    "backoff": "#b39ddb",
}
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser sets the text, so any script shows
    "svg.hashsalt": "toolweave",
    "text.parse_math": False,  # a name may hold `$`
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
}


def draw(
    strategies: Sequence[Mapping[str, Any]],
    samples: Mapping[str, Sequence[float]],
    example: Example | None,
) -> dict[str, bytes]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # the user's own might hand names to LaTeX
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = {"comparison": _comparison(strategies), "distributions": _distributions(samples)}
        if example is not None:
            figures |= {"timeline": _timeline(example), "graph": _graph(example)}
        return {name: _svg(figure) for name, figure in figures.items()}


def shown(example: Example) -> tuple[list[int], set[int]]:
    """The steps there is room for, the critical path first, and that path."""
    path = critical_path(example.links, example.results)
    chosen = list(dict.fromkeys([*path, *range(len(example.results))]))[:MAX_CALLS]
    return sorted(chosen), set(path)


def _svg(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return data.getvalue()


def _axes(height: float, width: float = 10) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def _in_time(axes: Axes, label: str) -> None:
    def tick(seconds: float, _: object) -> str:
        return f"{seconds:g} s" if seconds >= 1 else f"{seconds * 1000:g} ms"

    axes.xaxis.set_major_formatter(FuncFormatter(tick))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(label)
    axes.grid(axis="x", color="#e6e9ec")


def _name(example: Example, index: int, limit: int) -> str:
    return f"{index + 1} {shorten(printable(example.batch.steps[index].tool), limit)}"


def _comparison(strategies: Sequence[Mapping[str, Any]]) -> Figure:
    figure, axes = _axes(1.0 + 0.24 * len(strategies))
    for row, one in enumerate(strategies):
        wrong = one["equals_serial"] is False
        colour = _RUNNING if one["name"] == "graph" else _GREY
        look: Any = {"color": "white", "edgecolor": _FAILED, "hatch": "////"}
        axes.barh(row, one["p50"], 0.62, **(look if wrong else {"color": colour}))
        axes.plot([one["p50"], one["p95"]], [row, row], color=_CRITICAL, linewidth=0.8)
        axes.plot(one["p95"], row, "|", color=_CRITICAL)
        words = f"p50 {duration(one['p50'])}" + ", wrong outcome" * wrong
        place: Any = {"xytext": (6, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(words, (one["p95"], row), color=_FAILED if wrong else _CRITICAL, **place)
    axes.set_yticks(range(len(strategies)), [one["label"] for one in strategies])
    axes.set_ylim(len(strategies) - 0.4, -0.6)
    axes.set_xlim(0, 1.3 * max(one["p95"] for one in strategies) or 0.001)
    _in_time(axes, "time per batch: bars end at p50, lines at p95")
    return figure


def _distributions(samples: Mapping[str, Sequence[float]]) -> Figure:
    figure, axes = _axes(3.2)
    others = iter(matplotlib.color_sequences["tab10"][1:] + matplotlib.color_sequences["Dark2"])
    for number, (label, seconds) in enumerate(samples.items()):
        ordered = sorted(seconds)
        # A long recording has more points than the page has pixels.
        ranks = sorted({*range(0, len(ordered), len(ordered) // 500 + 1), len(ordered) - 1})
        shares = [100 * (rank + 1) / len(ordered) for rank in ranks]
        look: Any = {"color": _RUNNING, "linewidth": 2.4, "zorder": 3}
        if label != "graph":
            look = {
                "color": next(others),
                "linewidth": 1.1,
                "linestyle": "-" if number < 5 else "--",
            }
        times = [ordered[0], *(ordered[rank] for rank in ranks)]
        axes.step(times, [0, *shares], where="post", label=label, **look)
    axes.set_xlim(left=0)
    axes.set_ylabel("batches finished (%)")
    _in_time(axes, "time per batch")
    figure.legend(loc="outside right upper")
    return figure


def _waits(result: Result) -> Iterator[tuple[str, float, float]]:
    """Each cause, with where to draw it. A result has their lengths, but not their order."""
    at = result.started
    for cause, seconds in reversed(result.waited.items()):
        if cause == "backoff":
            yield cause, (result.started + result.ended - seconds) / 2, seconds
        else:
            at -= (seconds := min(seconds, at))
            yield cause, at, seconds


def _timeline(example: Example) -> Figure:
    steps, critical = shown(example)
    figure, axes = _axes(1.1 + 0.21 * len(steps))
    end = max(result.ended for result in example.results) or 0.001
    seen = {"running": _RUNNING}
    for row, index in enumerate(steps):
        result = example.results[index]
        colour = _RUNNING if result.ok else seen.setdefault("failed or skipped", _FAILED)
        width = max(result.ended - result.started, end / 400)
        axes.barh(row, width, 0.62, result.started, color=colour)
        for cause, left, seconds in _waits(result):
            if seconds > end / 1000:
                axes.barh(row, seconds, 0.62, left, color=_CAUSES[cause])
                seen[f"waits for {cause}"] = _CAUSES[cause]
        if index in critical:
            axes.barh(row, width, 0.62, result.started, fill=False, ec=_CRITICAL, lw=2, zorder=3)
    axes.set_yticks(range(len(steps)), [_name(example, index, 28) for index in steps])
    for index, label in zip(steps, axes.get_yticklabels(), strict=True):
        label.set_fontweight("bold" if index in critical else "normal")
    axes.set_ylim(len(steps) - 0.4, -0.6)
    axes.set_xlim(0, end * 1.01)
    _in_time(axes, "")
    handles = [Patch(color=colour, label=label) for label, colour in seen.items()]
    handles.append(Patch(fill=False, edgecolor=_CRITICAL, linewidth=2, label="critical path"))
    figure.legend(handles=handles, loc="outside lower center", ncols=min(6, len(handles)))
    return figure


def _graph(example: Example) -> Figure:
    """Each call stands one column to the right of the last that it waits for."""
    steps, critical = shown(example)
    column = dict.fromkeys(steps, 0)
    row: dict[int, int] = {}
    edges = [link for link in example.links if link.source in column and link.target in column]
    for link in edges:
        column[link.target] = max(column[link.target], column[link.source] + 1)
    taken: Counter[int] = Counter()
    for index in steps:
        beside = min((row[link.source] for link in edges if link.target == index), default=0)
        row[index] = max(taken[column[index]], beside)
        taken[column[index]] = row[index] + 1
    columns, rows = max(column.values()) + 1, max(row.values()) + 1
    figure, axes = _axes(0.3 + 0.34 * rows, max(10, 1.7 * columns))
    boxes = {}
    for index in steps:
        edge = {"ec": _CRITICAL, "lw": 2} if index in critical else {"ec": _GREY, "lw": 0.8}
        face = "#e8f2f9" if example.results[index].ok else "#fbe3d3"
        box = {"boxstyle": "round,pad=0.35", "fc": face, **edge}
        name = _name(example, index, 28 if columns < 4 else 14)
        boxes[index] = axes.text(
            column[index], row[index], name, ha="center", va="center", bbox=box
        )
    for link in edges:
        marked = link.source in critical and link.target in critical
        arrow = {
            "arrowstyle": "-|>",
            "color": _CRITICAL if marked else _GREY,
            "linestyle": "-" if link.kind == "data" else (0, (3, 2)),
            "shrinkA": 5,
            "shrinkB": 5,
            # One that passes over a column bends, or it would run through the box there.
            "connectionstyle": f"arc3,rad={0.1 * (column[link.target] > column[link.source] + 1)}",
        }
        ends: Any = {"xycoords": boxes[link.target], "textcoords": boxes[link.source]}
        axes.annotate("", (0, 0.5), (1, 0.5), arrowprops=arrow, zorder=1, **ends)
    axes.set_xlim(-0.5, columns - 0.5)
    axes.set_ylim(rows - 0.5, -0.5)
    axes.set_axis_off()
    return figure
