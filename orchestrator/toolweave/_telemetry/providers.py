"""Finds the application's OpenTelemetry providers, without importing OpenTelemetry."""

import os
import sys
from typing import Any

# Private names of opentelemetry-api. While no provider is set, its public getters search the
# environment, which takes a tenth of a small batch's time. A test fails if these names change.
TRACES = "opentelemetry.trace", "get_tracer_provider", "_TRACER_PROVIDER"
METERS = "opentelemetry.metrics._internal", "get_meter_provider", "_METER_PROVIDER"
_NAMED = any(f"OTEL_PYTHON{variable}" in os.environ for _, _, variable in (TRACES, METERS))


def providers(traces: Any, meters: Any) -> tuple[Any, Any] | None:
    """A batch's tracer and meter providers, given the orchestrator's. None if it has neither."""
    if traces is None and meters is None and not _NAMED:  # as for most batches, so it is quick
        traces_api, meters_api = sys.modules.get(TRACES[0]), sys.modules.get(METERS[0])
        if (traces_api is None or getattr(traces_api, TRACES[2], True) is None) and (
            meters_api is None or getattr(meters_api, METERS[2], True) is None
        ):
            return None
    found = _provider(traces, TRACES), _provider(meters, METERS)
    return None if found == (None, None) else found


def _provider(given: Any, where: tuple[str, str, str]) -> Any:
    """The `given` provider or else the global one. None if that is one of the API's stand-ins."""
    api, getter, variable = where
    if given is None:
        module = sys.modules.get(api)
        if not _NAMED and getattr(module, variable, module) is None:
            return None
        if (get := getattr(module, getter, None)) is None:
            return None
        given = get()
    return None if type(given).__module__.startswith(api) else given
