"""The `toolweave` command, and what only it needs."""
