"""Changes to a script: those that the user asks about, and those that find what costs the most."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from toolweave.lowlevel import ANYTHING, READ, WRITE, Key, listing
from toolweave_harness.files import InputError

from .script import Link, Script, Step
from .trial import Load, Trial

_CHANGE = re.compile(
    r"(?:(.+?)\.(rate|concurrency|latency|reads|writes|read_only|confirm)|(traffic))\s*=(.*)", re.S
)
_FIELD = re.compile(r"\{(\w+)\}")
_SUSPECTS = 3
"""How many tools, and how many limits, are tried. Each try is a whole replay."""


def apply(text: str, script: Script, load: Load) -> tuple[Script, Load]:
    """The script and load after changes such as `search.rate=2x; save.writes=file:{path}`."""
    try:
        for change in text.split(";"):
            if (found := _CHANGE.fullmatch(change.strip())) is None:
                raise ValueError("write LIMIT.rate=2x, TOOL.reads=KEY or traffic=2x, for example")
            name, setting, value = found[1], found[2], found[4].strip()
            if found[3]:
                load = _busier(load, _scaled(value, 1.0, factor_only=True))
            elif setting in ("rate", "concurrency"):
                script = _limit(script, name, setting, value)
            elif name not in script.tools:
                raise ValueError(f"no batch calls '{name}'; the tools are {listing(script.tools)}")
            else:
                script = _tool(script, name, setting, value)
    except ValueError as error:
        raise InputError(f"--what-if '{text}': {error}") from None
    return script, load


def _scaled(text: str, present: float | None, *, factor_only: bool = False) -> float:
    """`2x` multiplies and `20` replaces."""
    factor = text.lower().endswith("x")
    try:
        number = float(text[:-1] if factor else text)
    except ValueError:
        number = math.nan
    if not 1e-3 <= number <= 1e9 or (factor_only and not factor):
        wanted = "a factor such as 2x" if factor_only else "a number or a factor such as 2x"
        raise ValueError(f"'{text}' is not {wanted}, from 0.001 up")
    if factor and present is None:
        raise ValueError("it has none to multiply; give a number")
    return number * present if factor and present else number


def _busier(load: Load, factor: float) -> Load:
    if load.concurrency:
        return Load(concurrency=max(1, round(load.concurrency * factor)))
    if load.rate:
        return Load(rate=load.rate * factor)
    return Load(arrivals=[at / factor for at in load.arrivals or ()])


def _limit(script: Script, name: str, setting: str, value: str) -> Script:
    labels = {name} & script.limits.keys()
    if not labels:  # any tool that has a limit names it
        needed = {label for s in script.steps() if s.tool == name for label, _, _ in s.needs}
        labels = {label for label in needed if not label.startswith("orchestrator")}
    if len(labels) != 1:
        raise ValueError(f"name one of the limits: {listing(script.limits)}")
    spec = script.limits[label := labels.pop()]
    number = _scaled(value, getattr(spec, setting))
    fields: Any = {setting: number if setting == "rate" else max(1, round(number))}
    return replace(script, limits=script.limits | {label: replace(spec, **fields)})


def _tool(script: Script, name: str, setting: str, value: str) -> Script:
    if setting == "latency":
        factor = _scaled(value, 1.0, factor_only=True)
        return script.changed(name, lambda step: {"seconds": step.seconds * factor})
    if setting in ("confirm", "read_only"):
        if value.lower() != (only := "false" if setting == "confirm" else "true"):
            raise ValueError(f"write {setting}={only}")
        if setting == "confirm":
            return script.changed(name, lambda _: _UNASKED)
    mode = WRITE if setting == "writes" else READ
    templates = [] if value == "[]" else [one.strip() for one in value.split(",") if one.strip()]
    makers = [_key_maker(script, name, one) for one in templates if setting != "read_only"]

    fields = [] if setting == "read_only" else _FIELD.findall(value)

    def declare(step: Step) -> dict[str, Any]:
        def claims(arguments: dict[str, str]) -> Any:
            keys = [ANYTHING] if setting == "read_only" else [make(arguments) for make in makers]
            return () if step.gathers else tuple((key, mode) for key in keys)

        keyed_by = step.sources_of(fields)
        known = {name: one for name, one in step.arguments.items() if name not in step.referenced}
        wide = claims(known) if keyed_by else None
        changes = {"keys": claims(step.arguments), "wide": wide, "keyed_by": keyed_by}
        return changes | (_UNASKED if mode == READ else {})

    spec = replace(script.tools[name], writes=mode == WRITE)
    return replace(script.changed(name, declare), tools=script.tools | {name: spec})


_UNASKED: dict[str, Any] = {"alone": False, "approval": 0.0}


def _key_maker(script: Script, tool: str, template: str) -> Callable[[dict[str, str]], Key]:
    """Fills a template from a step's arguments, whose hashes are equal where the values were."""
    segments = [one for one in re.split(r"[:/](?![^{]*\})", template) if one]
    known = {name for step in script.steps() if step.tool == tool for name in step.arguments}
    for segment in segments:
        if "{" in segment and not ((found := _FIELD.fullmatch(segment)) and found[1] in known):
            raise ValueError(f"{segment} must be a whole argument in braces: {listing(known)}")
    files = _files(script) if segments[:1] == ["file"] and len(segments) == 2 else {}

    def make(arguments: dict[str, str]) -> Key:
        key = []
        for segment in segments:
            if (part := arguments.get(segment[1:-1]) if "{" in segment else segment) is None:
                break  # as in the core, a value that is absent widens the key
            key.append(part)
        return files.get(key[-1], tuple(key)) if key else ANYTHING

    return make


def _files(script: Script) -> dict[str, Key]:
    """A file's key is its real path, which only the tools that declared one have recorded."""
    found = {}
    for step in script.steps():
        template = re.search(r"'file:\{(\w+)\}'", script.tools[step.tool].declared)
        if template and len(step.keys) == 1 and template[1] in step.arguments:
            found[step.arguments[template[1]]] = step.keys[0][0]
    return found


class Suspect(NamedTuple):
    """A declaration or a limit, and the script without it."""

    kind: str
    name: str
    detail: str
    lifted: Script


def suspects(script: Script, links: Sequence[Sequence[Link]], trial: Trial) -> Iterator[Suspect]:
    """The tools and limits that had a part in the longest waits of this trial."""
    blamed: dict[str, Counter[str]] = {kind: Counter() for kind in ("keys", "alone", "limit")}
    for batch, edges, results in zip(script.batches, links, trial.results, strict=True):
        waits = [result.waited for result in results]
        for step, waited in zip(batch.steps, waits, strict=True):
            _blame(blamed, step, waited["claims"])
            blamed["alone"][step.tool] += _micro(waited["approval"])
            for label, _, _ in step.needs:
                if label in script.limits:
                    rate = waited["rate"] if script.limits[label].rate else 0.0
                    slots = waited["slots"] if script.limits[label].concurrency else 0.0
                    blamed["limit"][label] += _micro(rate + slots)
        for link in edges:
            if link.kind == "resource":
                _blame(blamed, batch.steps[link.source], waits[link.target]["claims"])
    for name, _ in (+blamed["keys"]).most_common(_SUSPECTS):
        free = script.changed(name, lambda _: {"keys": (), "wide": None, "keyed_by": ()})
        yield Suspect("declaration", name, script.tools[name].declared, free)
    for name, _ in (+blamed["alone"]).most_common(_SUSPECTS):
        detail = "keeps its order with every write"
        yield Suspect("approval", name, detail, script.changed(name, lambda _: _UNASKED))
    for label, _ in (+blamed["limit"]).most_common(_SUSPECTS):
        others = {one: spec for one, spec in script.limits.items() if one != label}
        yield Suspect("limit", label, str(script.limits[label]), replace(script, limits=others))


def _blame(blamed: dict[str, Counter[str]], step: Step, seconds: float) -> None:
    if step.keys:
        blamed["keys"][step.tool] += _micro(seconds)
    if step.alone:
        blamed["alone"][step.tool] += _micro(seconds)


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)
