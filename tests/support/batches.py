"""Shorthand for writing batches in tests."""

import anyio

from toolweave import Call, tool


def calls(*specs):
    """Each spec is a tool's name, or a name and its arguments."""
    pairs = [(spec, {}) if isinstance(spec, str) else spec for spec in specs]
    return [Call(f"c{index}", *pair) for index, pair in enumerate(pairs, 1)]


def codes(results):
    return ["ok" if result.ok else result.error.code for result in results]


def starts(results):
    return [round(result.started, 6) for result in results]


def sleeper(name, **options):
    """A tool that sleeps for `seconds` and returns `key`."""

    async def sleep(key: str = "k", seconds: float = 1, value: object = None):
        await anyio.sleep(seconds)
        return key

    return tool(sleep, name=name, **options)


async def together(*runs):
    """Starts each batch in turn, a moment apart, and returns all their results."""
    results = [None] * len(runs)

    async def run(index):
        await anyio.sleep(index * 1e-9)
        results[index] = await runs[index]

    async with anyio.create_task_group() as group:
        for index in range(len(runs)):
            group.start_soon(run, index)
    return results
