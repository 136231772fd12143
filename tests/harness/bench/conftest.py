import asyncio
import json
import sys

import pytest
from typer.testing import CliRunner

from toolweave_harness.bench.clock import VirtualLoop
from toolweave_harness.cli.main import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `toolweave bench` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments):
        return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)

    yield run
    sys.modules.pop("own_tools", None)


@pytest.fixture
def bench(cli):
    """The JSON report, with each strategy also under its name."""

    def run(*arguments):
        done = cli(*arguments, "--json")
        assert done.exit_code == 0, done.output
        data = json.loads(done.stdout)
        return data | {one["name"]: one for one in data["strategies"]}

    return run


@pytest.fixture
def virtually():
    def run(coroutine):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(coroutine)

    return run


@pytest.fixture
def traffic(tmp_path, monkeypatch, virtually):
    """Records batches, each a pair of its arrival and its calls. Gives the seconds each took."""
    from toolweave_harness import recorder

    def run(host, batches, **options):
        async def one(at, calls):
            await asyncio.sleep(at)
            await host.run(calls() if callable(calls) else calls)
            return asyncio.get_running_loop().time() - at

        async def every():
            with monkeypatch.context() as patch:
                patch.setattr(recorder, "time", asyncio.get_running_loop())
                return await asyncio.gather(*(one(at, calls) for at, calls in batches))

        (tmp_path / "traffic.jsonl").unlink(missing_ok=True)
        with recorder.record(host, tmp_path / "traffic.jsonl", **options) as recording:
            seconds = virtually(every())
        assert not recording.dropped
        return seconds

    return run
