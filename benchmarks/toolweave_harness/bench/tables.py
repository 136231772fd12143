"""The report in words and tables, which the terminal and the page both show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from toolweave.lowlevel import listing
from toolweave_harness.display import NO_DATA, Table, percent, show
from toolweave_harness.terminal import console, text

from .strategies import GRAPH

Data = Mapping[str, Any]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NO_DATA
    if seconds >= 10:
        return f"{seconds:,.1f} s"
    return (
        f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
    )


def _change(value: float | None) -> str:
    return NO_DATA if value is None else f"{value:+z.0%}"


def _rate(value: float | None) -> str:
    return NO_DATA if value is None else f"{value:,.{2 if value < 10 else 1}f}"


def graph_of(data: Data) -> Data:
    return next(one for one in data["strategies"] if one["name"] == GRAPH)  # type: ignore[no-any-return]


def heading(data: Data) -> tuple[str, str]:
    workload, settings = data["workload"], data["settings"]
    batches = f"{workload['batches']:,} batch{'es' * (workload['batches'] > 1)}"
    size = f"{batches}, {workload['calls']:,} calls, {settings['load']}"
    latency = {"recording": "Recorded latencies", "tools": "Real tools"}.get(workload["kind"])
    latency = latency or f"Simulated latency (median {duration(settings['latency'])})"
    runs = f"{settings['repeat']} run{'s' * (settings['repeat'] > 1)} from seed {settings['seed']}"
    return f"{workload['name']}: {size}", f"{latency}, {settings['clock']} time, {runs}."


def _outcome(one: Data) -> str:
    counts = one["outcome"]
    if counts["differing"]:
        return f"NO: {counts['differing']} of {counts['compared']}"
    if counts["states_differing"]:
        return "NO: state"
    verdict = "yes" if one["equals_serial"] else NO_DATA
    return f"{verdict}, {counts['reordered']} raced" if counts["reordered"] else verdict


def _times(data: Data) -> Table:
    rows = []
    for one in data["strategies"]:
        low, high = one["spread"]["p50"]
        varied = len(one["runs"]) > 1 and high
        spread = f"{(high - low) / (high + low):.0%}" if varied else ""
        p50, p95, p99 = (duration(one[name]) for name in ("p50", "p95", "p99"))
        rate, over = _rate(one["throughput"]), _change(one["over_bound"])
        rows.append([one["label"], p50, spread, p95, p99, rate, over, _outcome(one)])
    head = ["strategy", "p50", "+/-", "p95", "p99", "per s", "bound", "= serial"]
    strong = data["strategies"].index(graph_of(data))
    title = f"Time per batch (lower bound {duration(data['lower_bound'])} on average)"
    return Table(title, head, rows, range(1, 7), strong)


def _waits(data: Data) -> Iterator[Table]:
    known = [one for one in data["strategies"] if one["waits"]]
    causes = [c for c in known[0]["waits"] if any(one["waits"][c] >= 1e-4 for one in known)]
    if causes:
        rows = [[one["label"], *(duration(one["waits"][c]) for c in causes)] for one in known]
        yield Table("Mean wait per call", ["strategy", *causes], rows, range(1, 8), len(rows) - 1)


def execution(metrics: Data, title: str) -> Table:
    rates = ("success_rate", "retry_rate", "recovery_rate", "permission_denial_rate")
    rows = [[name.replace("_", " "), percent(metrics[name])] for name in rates]
    latency = metrics["latency"] or {}
    rows.append(["latency", ", ".join(f"{p} {duration(s)}" for p, s in latency.items()) or NO_DATA])
    if errors := metrics["errors"]:
        rows.append(["errors", listing((f"{n:,} {code}" for code, n in errors.items()), 8)])
    return Table(f"{title} ({metrics['calls']:,} calls)", ["metric", "value"], rows)


def _what_ifs(answers: Sequence[Data]) -> Table:
    rows = [
        [
            one["label"],
            *(duration(one[name]) for name in ("p50", "p95", "p99")),
            _rate(one["throughput"]),
            percent(one["execution"]["success_rate"]),
            _change(one["change"]),
        ]
        for one in answers
    ]
    head = ["change", "p50", "p95", "p99", "per s", "success", "mean"]
    return Table("What if (the graph, in virtual time)", head, rows, range(1, 7))


def _costs(costs: Sequence[Data]) -> Table:
    rows = [
        [f"{c['kind']} of {c['name']}", c["detail"], duration(c["seconds"]), f"{c['share']:.0%}"]
        for c in costs
    ]
    head = ["what", "as declared", "per batch", "share"]
    return Table("What costs the most (time saved without it)", head, rows, (2, 3), 0)


def _comparison(comparison: Data) -> Table:
    def shown(figure: str, value: Any) -> str:
        if figure == "equals_serial":
            return {True: "yes", False: "no", None: NO_DATA}[value]
        return percent(value) if figure == "success_rate" else duration(value)

    rows = [
        [
            check["figure"].replace("_", " "),
            *(shown(check["figure"], check[when]) for when in ("saved", "now")),
            "WORSE" if check["worse"] else "ok",
        ]
        for check in comparison["checks"]
    ]
    title = f"The graph against the saved run (tolerance {comparison['tolerance']:.0%})"
    return Table(title, ["figure", "saved", "now", "verdict"], rows, (1, 2))


def tables(data: Data) -> Iterator[Table]:
    yield _times(data)
    yield from _waits(data)
    if data["costs"]:
        yield _costs(data["costs"])
    if data["what_ifs"]:
        yield _what_ifs(data["what_ifs"])
    yield execution(graph_of(data)["execution"], "Execution as a graph")
    if data.get("comparison"):
        yield _comparison(data["comparison"])


def notes(data: Data) -> Iterator[str]:
    workload, graph = data["workload"], graph_of(data)
    if recorded := data["recorded"]:
        yield (
            f"As recorded, a batch took {duration(recorded['mean'])} on average and all took"
            f" {duration(recorded['wall'])}. Replayed as a graph: {duration(graph['mean'])} and"
            f" {duration(graph['wall'])}."
        )
    wrong = any(one["equals_serial"] is False for one in data["strategies"])
    if wrong and workload["kind"] == "recording":
        yield "Outcomes follow the declarations: an undeclared tool counts as writing everything."
    if not data["costs"]:
        yield "No single declaration or limit costs the graph as much as 1%."
    if workload["stood_in"]:
        yield (
            f"Not run, but simulated at {duration(data['settings']['latency'])} a call:"
            f" {listing(workload['stood_in'])}. Give --allow-writes to run them."
        )
    if workload["unsteady"]:
        yield (
            f"Not compared, because two serial runs differed too: {listing(workload['unsteady'])}."
            " If the runs change your data, give --reset."
        )
    if any("raced" in _outcome(one) for one in data["strategies"]):
        yield "Raced: batches in which conflicting calls overlapped or changed places."
    if any(one["waits"] is None for one in data["strategies"]):
        yield "Peers have no references, so they take extra turns. No model time is counted."


def show_report(data: Data) -> None:
    title, about = heading(data)
    console().print(text(title, "bold"), text(about), sep="\n")
    for table in tables(data):
        show(table)
    for line in notes(data):
        console().print("", text(line), sep="\n")
