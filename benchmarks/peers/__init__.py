"""Benchmarks that need the peers or other development tools. They are not in the wheel."""
