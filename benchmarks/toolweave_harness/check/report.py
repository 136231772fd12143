"""What a check found, and its text."""

from dataclasses import dataclass
from typing import Literal

from toolweave.lowlevel import printable


@dataclass(frozen=True, slots=True)
class Finding:
    """Evidence that a declaration is wrong.

    Attributes:
        kind: A read wrote, two calls that may overlap touched one thing, or their order mattered.
        turn: Which sample turn, from 1.
        tools: The tool, or the two tools in the order written.
        positions: Their calls' positions in the turn.
        thing: What was written or shared, or what differed. `ignore` takes this text.
        problem: The same in a sentence.
        fix: What to change.
    """

    kind: Literal["read-wrote", "overlap", "order"]
    turn: int
    tools: tuple[str, ...]
    positions: tuple[int, ...]
    thing: str
    problem: str
    fix: str


@dataclass(frozen=True, slots=True)
class Suggestion:
    """A declaration for a tool that has none.

    Attributes:
        tool: Its name.
        options: The keywords to give to `tool()`.
        caveat: What the declaration rests on, if not on what the tool was seen to touch.
    """

    tool: str
    options: dict[str, list[str] | str | bool]
    caveat: str = ""

    def __str__(self) -> str:
        return f"@tool({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    """The outcome of `check`. As text, it is what the command prints.

    Attributes:
        findings: The wrong declarations.
        declarations: One for each undeclared tool that ran.
        unseen: What the check could not see, and so does not vouch for.
        calls: How many calls were watched.
        pairs: How many pairs of calls were also run the other way round.
    """

    findings: list[Finding]
    declarations: list[Suggestion]
    unseen: list[str]
    calls: int
    pairs: int

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def __repr__(self) -> str:
        """The whole text, since this is what pytest shows of a failed `assert report.ok`."""
        lines = []
        for one in self.findings:
            lines += [f"{' and '.join(one.tools)} [{one.kind}]", f"  {one.problem}"]
            lines += [f"  Fix: {one.fix}", ""]
        for suggestion in self.declarations:
            lines += [f"{suggestion.tool} declares nothing. From these turns:", f"  {suggestion}"]
            lines += [f"  {suggestion.caveat}", ""] if suggestion.caveat else [""]
        if self.unseen:
            lines += ["Not seen:", *(f"  - {note}" for note in self.unseen), ""]
        found, calls = _count(len(self.findings), "finding"), _count(self.calls, "call")
        lines.append(f"{found} in {calls}, with {_count(self.pairs, 'pair')} run in both orders.")
        return "\n".join(map(printable, lines))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
