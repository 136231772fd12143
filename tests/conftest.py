"""Settings and fixtures for the whole suite."""

import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["support.journals", "support.redis_server"]

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Left unset, the agent frameworks call their makers' servers.
os.environ.update(
    LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_VERSION_CHECK="1"
)
os.environ["PATH"] += os.pathsep + str(ROOT / ".services" / "bin")

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would
# inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets. A test that needs it is skipped without it."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def program():
    """Finds a program by name. A missing one skips the test, or fails it in CI."""

    def find(name):
        if path := shutil.which(name):
            return path
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing(f"{name} is not installed; .ci/services installs it")

    return find


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    return find
