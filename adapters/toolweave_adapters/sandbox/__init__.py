"""Running a tool in another process: confined (`Sandbox`) or merely parallel (`Workers`)."""

from toolweave_adapters.sandbox._bubblewrap import Sandbox
from toolweave_adapters.sandbox._workers import Workers

__all__ = ["Sandbox", "Workers"]
