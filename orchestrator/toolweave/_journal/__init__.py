"""Stores paused batches, idempotent results and audit records."""
