"""A Redis server on loopback, for as long as a benchmark needs it."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import redis


@contextmanager
def redis_server(*, durable: bool) -> Iterator[str]:
    """Gives its URL. A `durable` one flushes to disk before each reply."""
    program = shutil.which("redis-server") or shutil.which(".services/bin/redis-server")
    if program is None:
        raise SystemExit("redis-server is not installed; .ci/services installs it")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"redis://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--dir", folder]
        command += ["--save", "", "--appendfsync", "always"]
        command += ["--appendonly", "yes" if durable else "no"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                for _ in range(500):
                    with suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:
                        client.ping()
                        break
                    time.sleep(0.02)
                yield url
            finally:
                server.kill()
