"""Sees what one call at a time touches: files, programs, SQL statements and HTTP requests."""

from .watcher import Seen, Watcher

__all__ = ["Seen", "Watcher"]
