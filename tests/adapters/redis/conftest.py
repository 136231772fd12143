import uuid

import pytest

from support.redis_server import RedisServer
from toolweave_adapters.redis import RedisCoordinator


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


@pytest.fixture
def join(redis_server, namespace):
    """Makes coordinators that know each other only through Redis, as two processes' do."""
    made = []

    def make(url=redis_server.url, lease=2.0, **options):
        made.append(RedisCoordinator(url, namespace=namespace, lease=lease, **options))
        return made[-1]

    yield make
    for coordinator in made:
        coordinator.close()


@pytest.fixture
def own_server(program, free_port, tmp_path):
    """Makes servers that a test may stop."""
    made = []

    def make(*options, persistent=True):
        server = RedisServer(
            program("redis-server"), free_port(), tmp_path, *options, persistent=persistent
        )
        made.append(server.start())
        return server

    yield make
    for server in made:
        server.kill()
