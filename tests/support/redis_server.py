"""A real Redis server on loopback. Use the `redis_server` fixture, or the class."""

import signal
import subprocess
import time

import pytest
import redis


class RedisServer:
    """Keeps an append-only file, as `RedisJournal` requires, unless `persistent` is false.

    A server that has just started grants nothing for one lease, so give coordinators a short one.
    """

    def __init__(self, program, port, folder, *options, persistent=True):
        self.url = f"redis://127.0.0.1:{port}"
        self.port = port
        self._command = [program, "--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder)]
        self._command += ["--save", "", "--appendonly", "yes" if persistent else "no", *options]
        self._process = None

    def client(self):
        return redis.Redis.from_url(self.url, decode_responses=True, retry=None)

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        give_up = time.monotonic() + 20
        while time.monotonic() < give_up and self._process.poll() is None:
            try:
                with self.client() as client:
                    client.ping()
                    return self
            except redis.ConnectionError:
                time.sleep(0.01)
        self.kill()
        raise RuntimeError("redis-server did not start")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        """It keeps its connections and answers nothing, as when the network fails."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


@pytest.fixture(scope="session")
def redis_server(program, free_port, tmp_path_factory):
    """Shared among tests: give each its own `namespace=`, and do not stop it."""
    with RedisServer(program("redis-server"), free_port(), tmp_path_factory.mktemp("redis")) as one:
        yield one
