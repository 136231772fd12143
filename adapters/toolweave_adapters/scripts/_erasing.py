"""Take the secrets out of the journal when a script that paused has run to its end.

A resume runs a script again from its text and the variables that it started with, and either may
hold a password. So both are erased, and the outcome is stored for a repeated resume to give. As in
a batch, results stay. So do the variables that the repeat of a key would read.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, NamedTuple, Self

from toolweave import Error
from toolweave.lowlevel import AnyTool, leaves

from ._calls import Calls, Step, details_of
from ._functions import functions_of, may_name
from ._marks import Marks
from ._outcome import Outcome
from ._report import writes_of
from ._state import State


def may_hold_secrets(
    code: str, base: State, tools: Iterable[AnyTool], holds_secret: Callable[[str], bool]
) -> bool:
    """Whether this script or an earlier one has a known secret, or names a tool that takes one."""
    takers = {name for name, one in functions_of(tools, False).items() if one.tool.secrets}
    if takers and base.history is None:
        return True
    texts = code, *(one.code for one in base.history or ())
    return any(holds_secret(text) or may_name(text, takers) for text in texts)


class Finished(NamedTuple):
    """What is kept of a script whose text is erased.

    Attributes:
        outcome: Without the arguments of its writes, where they may hold a secret.
        marks: The session's, at its end.
        outdates: `State.ids` of the variables that it may have changed, if any.
    """

    outcome: Outcome
    marks: Marks
    outdates: tuple[str, ...]

    @staticmethod
    def dumps(
        outcome: Outcome,
        calls: Calls,
        marks: Marks,
        outdates: Iterable[str],
        holds_secret: Callable[[str], bool],
    ) -> str:
        secrets = [str(one) for step in calls.steps for one in _secret_arguments(step) if one]

        def is_secret(step: Step) -> bool:
            assert step.function is not None
            if marks.sensitive or step.function.tool.secrets:
                return True
            text = "\n".join(map(str, leaves([step.question.args, step.question.kwargs])))
            return holds_secret(text) or any(secret in text for secret in secrets)

        plain = ("id", "output", "value", "line", "answer")
        fields = {name: getattr(outcome, name) for name in plain}
        fields["error"] = outcome.error and asdict(outcome.error)
        fields["writes"] = list(writes_of(calls, is_secret))
        fields["results"] = [[details_of(one), one.json] for one in outcome.results]
        return json.dumps([fields, asdict(marks), list(outdates)])

    @classmethod
    def loads(cls, text: str, calls: Calls) -> Self:
        fields, marks, outdates = json.loads(text)
        fields["error"] = fields["error"] and Error(**fields["error"])
        fields["writes"] = tuple(fields["writes"])
        fields["results"] = tuple(calls.result_from(*one) for one in fields["results"])
        return cls(
            Outcome(**fields, untrusted=tuple(marks["untrusted"])), Marks(**marks), tuple(outdates)
        )


def _secret_arguments(step: Step) -> Iterable[Any]:
    if step.function is None or step.call is None or not step.function.tool.secrets:
        return ()
    arguments = step.function.bind(step.question.args, step.question.kwargs)
    # A secret may be a field at any depth of an object.
    names = step.function.tool.secrets
    return leaves([one for name, one in arguments.items() if name in names or type(one) is dict])
