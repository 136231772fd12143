"""The operations that a rewritten script is made of: Python's own, extended to unknown values.

A call whose result is not in yet gives an unknown value, and from then on the scout is `ahead` of
the real script. Whatever is computed from an unknown value is unknown. A container may hold
unknown values and still be `known` itself; it is `whole` only if it holds none.

A container that may have been changed in an unknown way is *spoiled*: unknown from then on, under
every name that it has. An unknown value may itself be a known container, as in `groups[unknown]`.
That value is `ALIAS`, the containers that it may be have *escaped*, and a change to it spoils them
all. Any other unknown value is `FRESH`.
"""

import random
from collections import defaultdict, deque
from typing import Any

import _tw_helpers as helpers  # type: ignore[import-not-found]

# Looking for this in a value's `repr` finds an unknown at any depth, at native speed.
MARK = "<unknown to the scout>"


class Unknown:
    def __repr__(self) -> str:
        return MARK


class Coroutine:
    """A call of an `async def`, which runs when it is awaited."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        self.work = [function, args, kwargs]
        self.value = None


FRESH = Unknown()
ALIAS = Unknown()
FUNCTION = type(lambda: None)
SCALARS = (str, int, float, bool, type(None), bytes, range)
UNCHANGING = (FUNCTION, type(len), type(int), type(random))
CONTAINERS = (list, dict, set, deque)
VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()))
# These look at a container, and not into its elements.
SHALLOW_FUNCTIONS = (len, list, tuple, enumerate, zip, reversed)
SHALLOW_METHODS = ("get", "items", "keys", "values", "copy", "pop", "popleft", "setdefault")
OPERATORS: dict[str, Any] = {
    "Mult": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "FloorDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "Pow": lambda a, b: a**b,
}

host: Any = None
writes: Any = ()
ahead = False
stopped = False
missed_calls = False
unknowns = 0
gaps = 0
idle_steps = 0
most_idle_steps = 0
latest: Any = None
latest_unknown = False
fresh_may_hold_known = False
spoiled: dict[int, Any] = {id(FRESH): FRESH, id(ALIAS): ALIAS}
escaped: dict[int, Any] = {}
rewritten: dict[int, Any] = {}


def begin(ask: Any, names_of_writes: Any) -> None:
    global host, writes
    host, writes = ask, names_of_writes


def stop() -> Any:
    """The host never answers this. Where Monty cannot suspend it raises, hence the flag."""
    global stopped
    stopped = True
    host(idle_steps)


def stop_if_ahead(value: Any = None) -> Any:
    if ahead:
        stop()
    return value


def is_ahead() -> bool:
    return ahead


def miss_calls(may: bool) -> None:
    """Note if the scout passes over something that may call a tool."""
    global missed_calls
    missed_calls = missed_calls or may


def saw_every_call() -> bool:
    return not missed_calls


def count_unknowns() -> int:
    return unknowns


def count_step() -> None:
    global idle_steps
    if ahead:
        idle_steps += 1
        if idle_steps > most_idle_steps:
            stop()


def known(value: Any) -> bool:
    return id(value) not in spoiled


def whole(value: Any) -> bool:
    if not ahead or type(value) in SCALARS:
        return True
    return id(value) not in spoiled and MARK not in repr(value)


def require(value: Any) -> Any:
    return value if known(value) else stop()


def unknown(sources: Any = ()) -> Any:
    """An unknown value that may be, or may hold, any part of `sources`."""
    global unknowns
    unknowns += 1
    result = FRESH
    for value in sources:
        if value is ALIAS:
            result = ALIAS
        elif value is FRESH or type(value) in SCALARS or type(value) in UNCHANGING:
            continue
        else:
            escaped[id(value)] = value
            result = ALIAS
            if "iter" in type(value).__name__ or type(value) in (map, filter):
                spoiled[id(value)] = value  # it may have been advanced
    return result


def spoil(value: Any) -> None:
    if value is ALIAS or (value is FRESH and fresh_may_hold_known):
        spoil_escaped()
    elif known(value) and not isinstance(value, (SCALARS, UNCHANGING, VIEWS, tuple)):
        spoiled[id(value)] = value
        if isinstance(value, dict):
            value[MARK] = 1
        elif isinstance(value, set):
            value.add(MARK)
        elif isinstance(value, (list, deque)):
            value.append(MARK)


def spoil_escaped() -> None:
    left = list(escaped.values())
    seen = set()
    escaped.clear()
    while left:
        value = left.pop()
        if type(value) in SCALARS or type(value) is Unknown or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (CONTAINERS, VIEWS, tuple)):
            left.extend(value.values() if isinstance(value, dict) else value)
        spoil(value)


def change(target: Any, added: Any = ()) -> Any:
    """`target` is changed in a way that is not known, and may now hold parts of `added`."""
    global fresh_may_hold_known
    if type(target) in SCALARS:
        return unknown()
    spoil(target)
    if unknown(added) is ALIAS and target is FRESH:
        fresh_may_hold_known = True
    return unknown([target])


def skip(calls: Any, read: Any, changed: Any, changes_anything: bool, calls_tools: bool) -> Any:
    """Allow for code that may or may not run, and give a value that it may have made.

    Args:
        calls: The writes that it may make, each a name with its arguments.
        read: For each variable that it reads, a function that gives the value.
        changed: The same for the variables whose values it may change in place.
        changes_anything: It may also change any part of what it reads.
        calls_tools: It may call any tool at all.
    """
    miss_calls(calls_tools)
    for name, args, kwargs in calls:
        tool(name, None, args, kwargs)
    sources = _values(read)
    result = unknown(sources)
    for target in _values(changed):
        change(target, sources)
    if changes_anything:
        spoil(result)
    return result


def scalar(expression: Any) -> Any:
    """The value of a name, or of items of it, if that is one that nothing can change in place."""
    try:
        value = expression()
    except Exception:
        return FRESH
    return value if type(value) in SCALARS else FRESH


def rebind(new: Any, old: Any, updated: bool) -> Any:
    """A variable after skipped code that may have given it `new`, or `updated` it in place."""
    values = _values(old)
    if updated and values:
        change(values[0], [new])
    return unknown([new, *values])


def _values(variables: Any) -> Any:
    values = []
    for variable in variables:
        try:
            values.append(variable())
        except NameError:
            continue
    return values


def apply(operation: Any, needs: str, *operands: Any) -> Any:
    """`operation(*operands)`, if each is as `needs` says: "w" whole, "k" known or "-" anything."""
    if ahead:
        for need, value in zip(needs, operands):  # noqa: B905
            if (need == "k" and id(value) in spoiled) or (need == "w" and not whole(value)):
                return unknown(operands)
    return operation(*operands)


def compute(operation: Any, *operands: Any) -> Any:
    """`apply`, for an operation on whole values whose result is a number, a string or a bool."""
    if ahead:
        for value in operands:
            if not whole(value):
                return unknown()
    return operation(*operands)


def get_item(container: Any, key: Any) -> Any:
    if not ahead or (id(container) not in spoiled and whole(key)):
        return container[key]
    if isinstance(container, defaultdict):
        spoil(container)
    return unknown([container])


def set_item(value: Any, container: Any, key: Any) -> None:
    if known(container) and whole(key) and (known(value) or type(key) is not slice):
        container[key] = value
    else:
        change(container, [value])


def set_attribute(value: Any, target: Any, name: str) -> None:
    if known(target):
        setattr(target, name, value)
    else:
        change(target, [value])


def update(operator: str, target: Any, value: Any) -> Any:
    """`target += value` and the like. `operator` is named as in the `ast` module."""
    joins_lists = type(target) is list and type(value) is list and known(value)
    if not known(target) or not (joins_lists or (whole(target) and whole(value))):
        return change(target, [value])
    # These four are the ones that change a container in place.
    if operator == "Add":
        target += value
    elif operator == "Sub":
        target -= value
    elif operator == "BitOr":
        target |= value
    elif operator == "BitAnd":
        target &= value
    elif type(target) in SCALARS and operator in OPERATORS:
        target = OPERATORS[operator](target, value)
    else:
        stop()
    return target


def unpack(value: Any, shape: Any) -> Any:
    """`value`, such that it can be assigned to nested targets. `shape` is None for a name."""
    if shape is None or not ahead:
        return value
    if not known(value):
        part = unknown([value])
        return [unpack(part, inner) for inner in shape]
    parts = list(value)
    if len(parts) != len(shape):
        return parts
    return [unpack(part, inner) for part, inner in zip(parts, shape)]  # noqa: B905


def is_true(value: Any) -> bool:
    """False also if it is not known, which `was_unknown` then tells."""
    global latest, latest_unknown
    latest, latest_unknown = value, id(value) in spoiled
    return not latest_unknown and bool(value)


def is_known(value: Any) -> bool:
    global latest
    latest = value
    return id(value) not in spoiled


def was_unknown() -> bool:
    return latest_unknown


def tested() -> Any:
    """The value last given to `is_true` or `is_known`."""
    return latest


def either(first: Any, second: Any) -> Any:
    return unknown([first, second])


def elements(iterable: Any) -> Any:
    """What a `for` loop goes over. Spoiling adds a key, which a dict being iterated forbids."""
    if not known(iterable):
        return [FRESH]
    return list(iterable) if isinstance(iterable, (dict, set, VIEWS)) else iterable


def count_gaps() -> int:
    return gaps


def gap(*sources: Any) -> Any:
    """A comprehension may lack elements here, made from `sources`."""
    global gaps
    gaps += 1
    unknown(sources)
    return []


def collect(gaps_before: int, kind: str, found: Any) -> Any:
    """The value of a comprehension: a "list", "set" or "dict" of `found`."""
    global gaps
    complete, gaps = gaps == gaps_before, gaps_before
    if complete and kind == "list":
        return found
    if complete and kind == "set" and whole(found):
        return set(found)
    if complete and kind == "dict" and whole([pair[0] for pair in found]):
        return dict(found)
    unknown([value for value in found if type(value) is not tuple])
    unknown([part for value in found if type(value) is tuple for part in value])
    return unknown([ALIAS] if escaped else [])


def tool(name: str, line: int | None, args: Any, kwargs: Any) -> Any:
    """The host gives `[value]`, or else how many loop steps to take in search of another call."""
    global ahead, idle_steps, most_idle_steps
    if stopped:
        stop()
    missing: Any = None
    if known(args) and known(kwargs):
        missing = [index for index, value in enumerate(args) if not whole(value)]
        missing += [key for key, value in kwargs.items() if not whole(value)]
    miss_calls(missing != [])
    if missing != [] and name not in writes:
        return unknown()
    if missing is None:
        args, kwargs = [], {}
    elif missing:
        args = [None if index in missing else value for index, value in enumerate(args)]
        kwargs = {key: None if key in missing else value for key, value in kwargs.items()}
    steps, idle_steps = idle_steps, 0
    found = host(steps, name, line, args, kwargs, missing)
    if type(found) is list:
        return found[0]
    ahead, most_idle_steps = True, found
    return unknown()


def tool_as_value(name: str, line: int) -> Any:
    return register(lambda *args, **kwargs: tool(name, line, args, kwargs))


def register(function: Any) -> Any:
    """Note that a function was rewritten, so that it can be given unknown values."""
    rewritten[id(function)] = function
    return function


def register_async(function: Any) -> Any:
    return register(lambda *args, **kwargs: Coroutine(function, args, kwargs))


def settle(value: Any) -> Any:
    if type(value) is not Coroutine:
        return stop() if type(value).__name__ == "coroutine" else value
    if value.work:
        function, args, kwargs = value.work
        value.work = []
        value.value = function(*args, **kwargs)
    return value.value


def gather(*values: Any, return_exceptions: bool = False) -> Any:
    results = []
    for value in values:
        try:
            results.append(settle(value))
        except Exception as error:
            if not return_exceptions:
                raise
            results.append(error)
    return results


STAND_INS: dict[int, Any] = {
    id(helpers.gather): gather,
    id(helpers.create_task): settle,
    id(helpers.run): settle,
    id(helpers.settle): settle,
}
# A list shows the unknown values in it, and an iterator would hide them.
EAGER: dict[int, Any] = {
    id(helpers.lazy_zip): zip,
    id(helpers.lazy_enumerate): enumerate,
    id(helpers.lazy_reversed): reversed,
}


def call(function: Any, args: Any, kwargs: Any) -> Any:
    if function is print:
        return None
    if id(function) in rewritten or id(function) in STAND_INS:
        count_step()
        return STAND_INS.get(id(function), function)(*require(args), **require(kwargs))
    if not ahead:
        return function(*args, **kwargs)
    if not known(function) or (type(function) is FUNCTION and function not in helpers.PURE):
        stop()  # it may do anything
    if function is helpers.generate:
        return _generate(*args)
    if id(function) in EAGER and not whole(args):
        function = EAGER[id(function)]
    if function in SHALLOW_FUNCTIONS and known(args) and all(map(known, args)):
        return function(*args, **require(kwargs))
    return _builtin(lambda *args, **kwargs: function(*args, **kwargs), None, args, kwargs)


def _generate(step: Any, items: Any) -> Any:
    """`helpers.generate`, run at once so that the known parts of its elements stay known."""
    parts = [call(step, [item], {}) for item in items] if known(items) else [items]
    if not all(map(known, parts)):
        return unknown([items, *parts])
    found = [element for part in parts for element in part]
    return iter(found) if whole(found) else found


def method(invoke: Any, name: str, changes: bool, target: Any, args: Any, kwargs: Any) -> Any:
    """Call a method of a built-in type, or a function of a module, by `invoke(target, ...)`."""
    if target is helpers:
        return call(getattr(helpers, name), args, kwargs)
    if not ahead:
        return invoke(target, *args, **kwargs)
    if changes and type(target) is type(random):
        return change(require(args)[0], args)
    if target is random:
        return unknown(require(args))  # skipped code may have drawn numbers too
    if isinstance(target, CONTAINERS) and known(target) and known(args) and known(kwargs):
        if name in ("append", "appendleft") or (name in SHALLOW_METHODS and whole(args[:1])):
            return invoke(target, *args, **kwargs)
        if name == "extend" and len(args) == 1 and known(args[0]):
            return invoke(target, *args)
    if not whole(target):
        return (
            change(target, _operands(args, kwargs)) if changes else _give_up(target, args, kwargs)
        )
    result = _builtin(lambda *args, **kwargs: invoke(target, *args, **kwargs), target, args, kwargs)
    return change(target, _operands(args, kwargs)) if changes and not known(result) else result


def _builtin(function: Any, target: Any, args: Any, kwargs: Any) -> Any:
    operands = _operands(args, kwargs)
    if not all(map(whole, operands)):
        return _give_up(target, args, kwargs)
    if FUNCTION not in map(type, operands):
        return function(*args, **kwargs)
    # A callback, such as a sort key, can read unknown values by name.
    doubts: list[Any] = []
    args = [_watched(one, doubts) for one in args]
    kwargs = {key: _watched(one, doubts) for key, one in kwargs.items()}
    try:
        result = function(*args, **kwargs)
        if type(result) in (map, filter):
            result = iter(list(result))
    except Exception:
        if not doubts:
            raise
    return _give_up(target, args, kwargs) if doubts else result


def _watched(function: Any, doubts: Any) -> Any:
    def watched(*args: Any) -> Any:
        result = call(function, args, {})
        if not whole(result):
            doubts.append(result)
        return result

    return watched if type(function) is FUNCTION else function


def _give_up(target: Any, args: Any, kwargs: Any) -> Any:
    operands = _operands(args, kwargs)
    miss_calls(FUNCTION in map(type, operands))
    return unknown([target, *operands])


def _operands(args: Any, kwargs: Any) -> Any:
    return [*(args if known(args) else [args]), *(kwargs.values() if known(kwargs) else [kwargs])]
