"""What one script may use, and the exception that ends a script from outside."""

from dataclasses import asdict, dataclass

from toolweave import Error
from toolweave.lowlevel import require_positive


@dataclass(frozen=True, slots=True, kw_only=True)
class ScriptLimits:
    """Past any of these, a script is stopped with the error `too_large`, which it cannot catch.

    Args:
        cpu_seconds: Time spent computing. Waiting for tools does not count.
        memory: Bytes of the script's data, with the variables of earlier scripts.
        calls: Calls of tools.
        output: Characters printed, and again characters of the last expression's value.
        sleep_seconds: Time spent in `time.sleep` and `asyncio.sleep`.
        code: Characters of the script itself.
    """

    cpu_seconds: float = 2.0
    memory: int = 256_000_000
    calls: int = 10_000
    output: int = 1_000_000
    sleep_seconds: float = 60.0
    code: int = 100_000

    def __post_init__(self) -> None:
        require_positive(**asdict(self))


class Stopped(Exception):
    """Ends a script without running any more of it. The session's variables stay as they were."""

    def __init__(
        self, code: str, message: str, suggestion: str | None = None, line: int | None = None
    ) -> None:
        super().__init__(message)
        self.error = Error(code, message, False, suggestion)
        self.line = line
