"""Run a model's Python script as if line by line, while its independent reads overlap.

Install the `scripts` extra. `Session` is the place to start.
"""

from .._common.extras import needs_extra

with needs_extra("scripts"):
    from ._definition import Definition, definition
    from ._limits import ScriptLimits
    from ._outcome import Outcome
    from ._session import Session

__all__ = ["Definition", "Outcome", "ScriptLimits", "Session", "definition"]
