"""Runs sample turns on scratch data, and compares what tools touch with what they declare.

`watch` sees what a call touches, `running` runs the calls one at a time, `findings` and `orders`
judge them, and `suggest` writes declarations. Nothing in production imports this package.
"""

from .checking import check, check_sync
from .report import Finding, Report, Suggestion

__all__ = ["Finding", "Report", "Suggestion", "check", "check_sync"]
