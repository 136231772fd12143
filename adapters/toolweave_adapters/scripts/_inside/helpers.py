"""What `_desugar` makes a script call. It is also the module that a script knows as `asyncio`.

A tool gives its value at once, or a future where the script gathers it. So everything here takes
plain values as well as awaitables.
"""

import asyncio
import re
import time
from typing import Any


def _is_awaitable(value: Any) -> bool:
    return type(value).__name__ in ("coroutine", "Task", "_asyncio.Task")


async def settle(value: Any) -> Any:
    return await value if _is_awaitable(value) else value


async def _attempt(value: Any) -> Any:
    try:
        return True, await settle(value)
    except Exception as error:
        return False, error


async def gather(*values: Any, return_exceptions: bool = False) -> Any:
    # As in a batch, a failure does not cut the others short, and the first in order is raised.
    ends = await asyncio.gather(*[_attempt(value) for value in values])
    for succeeded, value in ends:
        if not succeeded and not return_exceptions:
            raise value
    return [value for _, value in ends]


def create_task(value: Any) -> Any:
    return asyncio.create_task(settle(value))


ensure_future = create_task


def run(value: Any) -> Any:
    return asyncio.run(settle(value))


def sleep(delay: float, result: Any = None) -> Any:
    time.sleep(delay)
    return result


def _first(pair: Any) -> Any:
    return pair[0]


def by_key(name: str, pairs: Any, **options: Any) -> Any:
    """`sorted`, `min` or `max` of `(key, item)` pairs whose keys are already computed."""
    if name == "sorted":
        return [pair[1] for pair in sorted(pairs, key=_first, **options)]
    if not pairs and "default" in options:
        return options["default"]
    return (min(pairs, key=_first) if name == "min" else max(pairs, key=_first))[1]


def substitute(pattern: Any, replace: Any, string: str, count: int = 0, flags: int = 0) -> str:
    """`re.sub`, with a function that gives each replacement."""
    compiled = re.compile(pattern, flags) if isinstance(pattern, str) else pattern
    parts, end = [], 0
    for found in list(compiled.finditer(string))[: count or None]:
        parts += [string[end : found.start()], replace(found) or ""]
        end = found.end()
    return "".join([*parts, string[end:]])


def has_attribute(value: Any, name: str, kinds: str) -> bool:
    """`hasattr`, given the names of the built-in types that have this attribute in CPython."""
    return type(value).__name__ in kinds.split() or hasattr(value, name)
