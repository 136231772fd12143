"""What the model may pass to a tool: the part that type hints and JSON Schemas have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from .._base.errors import Refusal
from .._base.text import listing
from .annotations import Marks
from .depends import Dependency, dependency_of
from .hints import is_context
from .mismatch import Mismatch

MAX_PROBLEMS = 8


class Signature(ABC):
    """A tool's parameters, and the validation of a call's arguments.

    Attributes:
        schema: As shown to the model, in the normal form of `schema.py`.
        parameters: The names under which `validate` gives the arguments.
        aliases: By parameter, the other names that the model may write for it.
        marks: By parameter.
        context: The keyword under which `Tool.run` takes a `Context`, if it needs one.
        dependencies: By parameter, what `Depends` makes for it.
        keeps_digits: Some parameter is a `Decimal`, so long numbers must not pass through a float.
    """

    schema: dict[str, Any]
    parameters: Collection[str]

    def __init__(self) -> None:
        self.aliases: dict[str, list[str]] = {}
        self.marks: dict[str, Marks] = {}
        self.context: str | None = None
        self.dependencies: dict[str, Dependency] = {}
        self.keeps_digits = False

    @abstractmethod
    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The tool's keyword arguments. Raises a `Refusal` that lists the problems."""

    @abstractmethod
    def validate_one(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """One parameter's value, for a key that is wanted while others await references.

        Raises:
            Mismatch: The value is invalid, or cannot be known yet.
        """

    def _hide(self, name: str, hint: Any, default: Any) -> bool:
        """Note a parameter that the application fills. False if it is the model's to fill."""
        if dependency := dependency_of(hint, default):
            self.dependencies[name] = dependency
        elif not is_context(hint):
            return False
        elif self.context is not None:
            raise TypeError("only one parameter can take the Context")
        else:
            self.context = name
        return True

    def _refuse(self, problems: list[Mismatch]) -> Refusal:
        required = self.schema.get("required", ())
        names = self.schema["properties"]
        shown = listing(name if name in required else f"{name} (optional)" for name in names)
        return Refusal(
            "invalid_arguments",
            "Invalid arguments. " + "; ".join(map(str, problems[:MAX_PROBLEMS])),
            f"Correct them and call again. Parameters: {shown}.",
        )
