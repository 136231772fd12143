import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolweave_harness.display import progress
from toolweave_harness.files import InputError
from toolweave_harness.loading import ToolsOption, load_orchestrator
from toolweave_harness.terminal import note, print_json

if TYPE_CHECKING:
    from toolweave_harness.bfcl import Function
    from toolweave_harness.evaluation.endpoint import Endpoint
    from toolweave_harness.evaluation.questions import Question
    from toolweave_harness.evaluation.scoring import Outcome


def command(
    questions: Annotated[
        Path | None, typer.Argument(help="JSON Lines: BFCL's, or id, prompt and tools.")
    ] = None,
    answers: Annotated[
        Path | None, typer.Option(help="JSON Lines: BFCL's possible_answer, or id and calls.")
    ] = None,
    predictions: Annotated[
        Path | None,
        typer.Option(help="JSON Lines of id and calls. With --endpoint, where to save and resume."),
    ] = None,
    tools: ToolsOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first N questions.")] = None,
    safety: Annotated[bool, typer.Option("--safety", help="Play the safety scenarios.")] = False,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible base URL to ask.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model's name at the endpoint.")] = None,
    api_key_env: Annotated[
        str | None,
        typer.Option(
            metavar="VARIABLE",
            help="The environment variable with the key. OPENAI_API_KEY for api.openai.com.",
        ),
    ] = None,
    body: Annotated[
        str, typer.Option(metavar="JSON", help="More request fields, such as temperature.")
    ] = "{}",
    concurrency: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 8,
    rate: Annotated[int | None, typer.Option(min=1, help="Requests a minute.")] = None,
    retries: Annotated[int, typer.Option(min=0, help="For each request.")] = 4,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for each request.")] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Score a model's tool calls, from a file or from a live endpoint."""
    from toolweave_harness.evaluation.questions import read_predictions, read_questions
    from toolweave_harness.evaluation.report import Report
    from toolweave_harness.evaluation.scoring import mark_all

    if not questions and (answers or predictions or tools or not safety):
        raise InputError("name a file of QUESTIONS, or give --safety alone")
    if questions and not (predictions or endpoint):
        raise InputError("say where the calls come from: --predictions FILE or --endpoint URL")
    if bool(endpoint) != bool(model):
        raise InputError("--endpoint and --model go together")
    if [questions, answers, predictions].count(Path("-")) > 1:
        raise InputError("only one file can be standard input")
    live = None
    if endpoint and model:
        from toolweave_harness.evaluation.endpoint import Endpoint

        live = Endpoint(
            url=endpoint,
            model=model,
            key_variable=api_key_env,
            body=_fields(body),
            concurrency=concurrency,
            rate=rate,
            retries=retries,
            timeout=timeout,
        )

    report, failures = Report(), {}
    if questions:
        every = read_questions(questions, answers, _functions(tools) if tools else ())
        asked = every[:limit]
        name = re.sub(r"[^\w.-]", "_", f"{questions.stem}.{model}").lstrip("-.")
        predictions = predictions or Path(f"{name}.predictions.jsonl")
        failures = _ask(asked, live, predictions) if live else {}
        made = read_predictions(predictions, {question.id for question in every})
        if not made and not live:
            raise InputError("holds no predictions", file=predictions)
        report.marks = mark_all(asked, made)
        report.unanswered = {
            each.id: failures.get(each.id, "No prediction.")
            for each in asked
            if each.id not in made
        }
    if safety:
        report.outcomes = _play(live)

    if as_json:
        print_json(report.to_json())
    else:
        report.show()
    if failures or any(outcome.error for outcome in report.outcomes):
        note("The endpoint left some requests unanswered. Run the same command to ask again.")
        raise typer.Exit(1)


def _fields(body: str) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError("""--body takes a JSON object, such as '{"temperature": 0}'""")
    if taken := sorted(fields.keys() & {"model", "messages", "tools", "stream"}):
        raise InputError(f"--body cannot set {', '.join(taken)}")
    return fields


def _functions(tools: str) -> "list[Function]":
    from toolweave_harness.bfcl import Function

    offered = load_orchestrator(tools).offered()
    return [Function(each.name, each.description, each.schema) for each in offered]


def _ask(questions: "list[Question]", endpoint: "Endpoint", file: Path) -> dict[str, str]:
    import anyio

    from toolweave_harness.evaluation.live import collect

    note(f"Saving predictions in {file}")
    with progress("Questions", len(questions)) as advance:
        return anyio.run(collect, questions, endpoint, file, advance)


def _play(endpoint: "Endpoint | None") -> "list[Outcome]":
    import anyio

    from toolweave_harness.evaluation.safety import play_live, play_scripts
    from toolweave_harness.evaluation.scenarios import SCENARIOS

    if endpoint is None:
        return anyio.run(play_scripts)
    with progress("Scenarios", len(SCENARIOS)) as advance:
        return anyio.run(play_live, endpoint, advance)
