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

    - `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT` and `OTEL_EXPORTER_OTLP_METRICS_ENDPOINT` are full URLs,
      and `OTEL_EXPORTER_OTLP_ENDPOINT` is a base URL for both.
    - `OTEL_TRACES_EXPORTER` and `OTEL_METRICS_EXPORTER` take `otlp`, `none`, `console` or any
      installed exporter, such as `prometheus`. Commas separate several.
    - `OTEL_EXPORTER_OTLP_PROTOCOL` is `http/protobuf` by default, where the SDK's own set-up would
      use gRPC. `grpc` needs `opentelemetry-exporter-otlp-proto-grpc`.
    - `OTEL_BSP_MAX_QUEUE_SIZE`, the spans held for export, is 16,384 by default.
    - `OTEL_SERVICE_NAME`, `OTEL_SDK_DISABLED`, `OTEL_TRACES_SAMPLER`, `OTEL_PYTHON_ID_GENERATOR`,
      and the variables for headers, compression, timeouts and resource attributes work as in the
      SDK. Logs are not exported.
    - `OTEL_CONFIG_FILE` replaces the other variables. It needs `opentelemetry-configuration`, and
      the SDK's own queue size and wait at exit then apply.

    At exit, and in the provider's `force_flush()`, export is given up once the collector has taken
    nothing for two seconds. `force_flush()` returns whether every span since the last flush was
    delivered.

    Args:
        service_name: Used unless the variables give one.

    Raises:
        ValueError: The variables ask for a protocol or a plug-in that is not installed.
    """
    from .export import install

    return install(service_name)
