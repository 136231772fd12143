"""What `_desugar` makes a script call. It is also the module that a script knows as `asyncio`.

A tool gives its value at once, or a future where the script gathers it. So everything here takes
plain values as well as awaitables.
"""

import asyncio
import binascii
import itertools
import time
from typing import Any

# Monty has no exception classes but its own. Nothing raises this one, and only `Exception` is
# above it.
ToolError = binascii.Incomplete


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


def lazy_zip(*iterables: Any, strict: bool = False) -> Any:
    if strict:
        return map(_require_all, itertools.zip_longest(*iterables, fillvalue=_require_all))
    return map(lambda *items: items, *iterables) if iterables else iter(())


def _require_all(items: Any) -> Any:
    ended = [item is _require_all for item in items]
    if True in ended:
        odd = ended.index(not ended[0])
        others = "argument 1" if odd == 1 else f"arguments 1-{odd}"
        length = "longer" if ended[0] else "shorter"
        raise ValueError(f"zip() argument {odd + 1} is {length} than {others}")
    return items


def lazy_enumerate(iterable: Any, start: int = 0) -> Any:
    return map(lambda item, count: (count, item), iterable, itertools.count(start))


def lazy_reversed(items: Any) -> Any:
    if type(items) is not list:
        return iter(reversed(items))
    indexes = itertools.takewhile(lambda index: index < len(items), range(len(items) - 1, -1, -1))
    return map(lambda index: items[index], indexes)  # noqa: C417


def generate(step: Any, items: Any) -> Any:
    """A generator expression over `items`. `step` gives the list of its elements for one."""
    return map(lambda element: element, itertools.chain.from_iterable(map(step, items)))  # noqa: C417


class_of = type  # a script may have a variable of that name


def name_of(value: Any) -> Any:
    return "ToolError" if value is ToolError else value.__name__


def repr_of(value: Any) -> str:
    return f"ToolError({str(value)!r})" if type(value) is ToolError else repr(value)


def raise_if_lack(error: Any, attributes: str) -> None:
    """Raise an error again that CPython would not have had, which has all these `attributes`."""
    if type(error) is AttributeError and str(error).count("'") == 4:
        _, kind, _, name, _ = str(error).split("'")
        if f"{kind.split('.')[-1]}.{name}" in attributes.split():
            raise error
    elif isinstance(error, RuntimeError) and (
        "cannot suspend" in str(error) or "Internal error in monty" in str(error)
    ):
        raise error


def has_attribute(value: Any, name: str, kinds: str) -> bool:
    """`hasattr`, given the names of the built-in types that have this attribute in CPython."""
    return type(value).__name__ in kinds.split() or hasattr(value, name)


# The functions that do nothing but compute their value, which the scout may therefore call.
PURE = [by_key, has_attribute, name_of, repr_of, raise_if_lack, generate]
PURE += [lazy_zip, lazy_enumerate, lazy_reversed]
