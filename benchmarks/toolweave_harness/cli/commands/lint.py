"""`toolweave lint`: prints the findings of `toolweave_harness.lint`."""

from dataclasses import asdict
from typing import Annotated

import typer

from toolweave_harness.files import InputError
from toolweave_harness.loading import load_orchestrator
from toolweave_harness.terminal import console, print_json, text


def command(
    tools: Annotated[
        str,
        typer.Argument(metavar="MODULE:NAME", help="An orchestrator, a list of tools or one tool."),
    ],
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE[:TOOL]", help="Accept a rule's findings. May be repeated."),
    ] = None,
    max_tools: Annotated[int, typer.Option(min=1, help="More tools than this is a finding.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Review tool definitions. Exits with 1 if there are findings."""
    from toolweave_harness.lint import RULES, review

    loaded = load_orchestrator(tools).tools
    if not loaded:
        raise InputError(f"{tools} holds no tools")
    ignored = set(ignore or ())
    for rule, colon, name in (entry.partition(":") for entry in sorted(ignored)):
        if rule not in RULES:
            raise InputError(f"--ignore: '{rule}' is not one of {', '.join(RULES)}")
        if colon and name not in loaded:
            raise InputError(f"--ignore: there is no tool '{name}'")
    findings = [
        finding
        for finding in review(list(loaded.values()), max_tools=max_tools)
        if ignored.isdisjoint((finding.rule, f"{finding.rule}:{finding.tool}"))
    ]

    if as_json:
        print_json({"version": 1, "tools": len(loaded), "findings": list(map(asdict, findings))})
    else:
        for finding in findings:
            where = ".".join(filter(None, (finding.tool, finding.parameter))) or "all tools"
            console().print(text(where, "bold"), text(f"[{finding.rule}]", "yellow"))
            for line in (f"  {finding.problem}", f"  Fix: {finding.fix}", ""):
                console().print(text(line), soft_wrap=True)
        console().print(f"{_count(len(findings), 'finding')} in {_count(len(loaded), 'tool')}.")
    raise typer.Exit(1 if findings else 0)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
