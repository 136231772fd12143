"""Claims, limits and a journal that hold across processes and machines."""

try:
    import redis as _redis  # noqa: F401
except ImportError as error:
    raise ImportError("this needs the redis extra: pip install 'toolweave[redis]'") from error

from ._coordinator import RedisCoordinator
from ._journal import RedisJournal

__all__ = ["RedisCoordinator", "RedisJournal"]
