"""Sets OpenTelemetry up, for hosts that have not done so themselves."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


def configure_tracing(*, service_name: str | None = None) -> "TracerProvider":
    """Export spans as the standard `OTEL_*` variables say, and make that the global provider.

    With none of them set, spans go over OTLP/HTTP to `localhost:4318`. Metrics are exported too if
    the variables name an endpoint or an exporter for them. A global provider that is already set
    is left as it is, and returned.

    Args:
        service_name: Used unless the variables give one.

    Raises:
        ValueError: The variables ask for an exporter that is not installed.
    """
    from .export import install

    return install(service_name)
