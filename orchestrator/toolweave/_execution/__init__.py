"""Runs a batch: the only package that joins planning, permissions, the journal and telemetry."""
