"""Temporal's development server on loopback, for the tests and the benchmark."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SETTINGS = [
    "frontend.enableServerVersionCheck=false",
    # At its default of 20, the server's own queue adds up to 50 ms to every step of a workflow.
    "history.transferProcessorMaxPollRPS=1000",
]


@contextmanager
def temporal_server(program: str) -> Iterator[str]:
    """Gives its address."""
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, http, metrics = (str(probe.getsockname()[1]) for probe in probes)
    plain = ["--disable-config-file", "--disable-config-env"]
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", *plain]
    command += ["--port", port, "--http-port", http, "--metrics-port", metrics]
    for setting in _SETTINGS:
        command += ["--dynamic-config-value", setting]
    address = f"127.0.0.1:{port}"
    ready = [program, "operator", "namespace", "describe", "-n", "default", "--address", address]
    environment = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    quiet = subprocess.DEVNULL
    server = subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet)
    try:
        deadline = time.monotonic() + 60
        while subprocess.run([*ready, *plain], capture_output=True).returncode:
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("Temporal's server did not start")
            time.sleep(0.1)
        yield address
    finally:
        server.kill()
        server.wait()
