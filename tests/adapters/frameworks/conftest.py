"""The fixtures that run a test in each framework, and a graph both sync and async."""

import asyncio
from pathlib import Path

import pytest

from support.frameworks import FRAMEWORKS


@pytest.fixture(
    params=["node", "node-saved-sync", "agent", "agent-sync", "pydantic-ai", "openai-agents"]
)
def framework_name(request):
    """One for each way of handing calls over. A module overrides this to try more or fewer."""
    return request.param


@pytest.fixture
async def framework(framework_name):
    """The application, which must leave no task of ours behind."""
    before = asyncio.all_tasks()
    yield FRAMEWORKS[framework_name]
    files = [task.get_coro().cr_code.co_filename for task in asyncio.all_tasks() - before]
    assert not [
        file
        for file in files
        if any(part.startswith("toolweave") for part in Path(file).parts[-3:])
    ]


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda graph, *args, **options: graph.invoke(*args, **options)
    return lambda graph, *args, **options: asyncio.run(graph.ainvoke(*args, **options))
