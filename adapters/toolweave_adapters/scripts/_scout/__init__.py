"""Runs ahead of a script, in a copy of its session, to find the reads that it will make."""
