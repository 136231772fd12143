"""Sets OpenTelemetry up, for applications that have not done so themselves."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


def configure_tracing(*, service_name: str | None = None) -> "TracerProvider":
    """Export spans as the standard `OTEL_*` variables say, and make that the global provider.

    With none of them set, spans go over OTLP/HTTP to `localhost:4318`. Metrics are exported too if
    the variables name an endpoint or an exporter for them. A global provider that is already set
    is left as it is, and returned.

    Example:
        Call it once, as the application starts.

        ```python
        toolweave.configure_tracing(service_name="support")
        ```

    Args:
        service_name: Used unless the variables give one.

    Raises:
        ValueError: The variables ask for a protocol or a plug-in that is not installed.
    """
    from .export import install

    return install(service_name)
