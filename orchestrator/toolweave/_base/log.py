"""Log events, without touching the host's logging set-up."""

import logging
import sys
from functools import cache
from typing import Any


def logger(name: str, level: int) -> Any:
    """A structlog logger, or None if nothing would be written.

    Unconfigured, structlog prints to standard output, so events then go to `logging` as JSON.
    """
    structlog = sys.modules.get("structlog")
    # Another thread may be halfway through importing it.
    if hasattr(structlog, "wrap_logger") and structlog and structlog.is_configured():
        return structlog.get_logger(name)
    standard = _standard(name)
    # With no handler `logging` prints warnings itself, and a failed call is the model's business.
    heard = standard.isEnabledFor(level) and (level >= logging.ERROR or standard.hasHandlers())
    return _through_logging(name) if heard else None


_standard = cache(logging.getLogger)


@cache
def _through_logging(name: str) -> Any:
    import structlog

    return structlog.wrap_logger(
        _standard(name),
        processors=[structlog.processors.JSONRenderer()],
        wrapper_class=structlog.stdlib.BoundLogger,
    )
