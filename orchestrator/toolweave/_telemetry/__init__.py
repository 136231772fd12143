"""Reports batches to OpenTelemetry as spans and metrics."""
