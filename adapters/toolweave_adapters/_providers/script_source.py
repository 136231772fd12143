"""The code in a call of `run_script`: from whole arguments, or line by line from a stream."""

import json
import re
from typing import Any

from toolweave.lowlevel import Refusal, Sizes, arguments_text, parse_arguments

from .._common.script_names import RUN_SCRIPT
from .draft import WrittenCall

_OPENING = re.compile(r'\s*\{\s*"code"\s*:\s*"')
_LONGEST_OPENING = 100
# As many whole lines as there are at the start of the inside of a JSON string.
_LINES = re.compile(r'(?:(?:[^"\\]++|\\[^n])*+\\n)*+')


def code_in(arguments: Any, sizes: Sizes) -> str:
    """The script in a call's arguments. Raises `Refusal` if they hold anything else."""
    given = parse_arguments(arguments_text(arguments), sizes)
    if given.keys() != {"code"} or not isinstance(code := given["code"], str):
        message = f'{RUN_SCRIPT} takes only "code", the script as one string.'
        raise Refusal("invalid_arguments", message, 'Send {"code": "..."}.')
    return code


class ScriptSource:
    """Decodes the first call of a streamed turn while it arrives, if that call is a script.

    Attributes:
        call: That call, once it is known to be one.
    """

    def __init__(self) -> None:
        self.call: WrittenCall | None = None
        self._listening = True
        self._opened = False
        self._undecoded: list[str] = []
        self._lines: list[str] = []

    def add(self, call: WrittenCall, fragment: str) -> None:
        """Take a piece of some call's arguments."""
        if not self._listening:
            return
        if call.name != RUN_SCRIPT or self.call not in (None, call):
            self._listening = False
            return
        self.call = call
        # The two characters of a line break may come in different pieces.
        joint = self._undecoded[-1][-1:] if self._undecoded else ""
        self._undecoded.append(fragment)
        if "\\n" in joint + fragment:
            self._decode()

    def take(self) -> str:
        """The whole lines that have arrived since the last time."""
        lines, self._lines = self._lines, []
        return "".join(lines)

    def _decode(self) -> None:
        text = "".join(self._undecoded)
        if not self._opened and (opening := _OPENING.match(text, 0, _LONGEST_OPENING)):
            text, self._opened = text[opening.end() :], True
        lines = _LINES.match(text) if self._opened else None
        # What cannot be decoded here is judged with the whole arguments, when they are in.
        if lines is None:
            self._listening = False
            return
        try:
            self._lines.append(json.loads(f'"{lines[0]}"'))
        except ValueError:
            self._listening = False
        rest = text[lines.end() :]
        self._undecoded = [rest] if rest else []
        if not lines[0] and len(rest) > 10_000:  # or one endless line would take quadratic time
            self._listening = False
