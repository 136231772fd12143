"""Calls into `datetime` that `_desugar` sends here, since Monty would take other inputs.

A script that tries one format after another would go wrong without any error.
"""

import re
from datetime import date, datetime, timedelta
from typing import Any

_MICROSECONDS = {
    "days": 86_400_000_000,
    "seconds": 1_000_000,
    "microseconds": 1,
    "milliseconds": 1000,
    "minutes": 60_000_000,
    "hours": 3_600_000_000,
    "weeks": 604_800_000_000,
}
_ISO = (
    r"([0-9]{4})-?([0-9]{2})-?([0-9]{2})"
    r"(?:(.)([0-9]{2})(?::?([0-9]{2})(?::?([0-9]{2})(?:[.,]([0-9]+))?)?)?(Z|[-+][0-9:]+)?)?"
)


def strptime(kind: Any, text: Any, format: Any) -> Any:
    """Monty lets `%Y` take fewer than four digits, so that "03/05/24" is in the year 24."""
    found = kind.strptime(text, format)
    if "%Y" in format and f"{found.year:04d}" not in text:
        raise ValueError(f"time data {text!r} does not match format {format!r}")
    return found


def fromisoformat(kind: Any, text: Any) -> Any:
    """Monty takes no nanoseconds, and no form without its separators or its minutes."""
    try:
        return kind.fromisoformat(text)
    except ValueError:
        parts = re.fullmatch(_ISO, text) if kind in (date, datetime) else None
        if parts is None or (kind is date and parts[4]):
            raise
    year, month, day, _, hour, minute, second, fraction, zone = parts.groups()
    zone = f"{zone}:00" if zone and len(zone) == 3 else zone or ""
    time = f"T{hour or '00'}:{minute or '00'}:{second or '00'}.{(fraction or '0')[:6]}{zone}"
    return kind.fromisoformat(f"{year}-{month}-{day}{'' if kind is date else time}")


def duration(kind: Any, *args: Any, **amounts: Any) -> Any:
    """Monty's `timedelta` takes only integers."""
    given = {**dict(zip(_MICROSECONDS, args)), **amounts}  # noqa: B905
    if kind is not timedelta or float not in map(type, given.values()):
        return kind(*args, **amounts)
    total = sum([amount * _MICROSECONDS[unit] for unit, amount in given.items()])
    return timedelta(microseconds=round(total))
