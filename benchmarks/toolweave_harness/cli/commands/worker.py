"""`toolweave worker`."""

import asyncio
import logging
import signal
import time
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...files import InputError
from ...loading import ToolsOption, load_object, load_orchestrator
from ...terminal import note

if TYPE_CHECKING:
    from toolweave import Orchestrator


def command(
    tools: ToolsOption,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Temporal's address. By default, what the TEMPORAL_* variables or Temporal's"
            " configuration file say, or else localhost:7233.",
        ),
    ] = None,
    namespace: Annotated[str | None, typer.Option(help="Temporal's namespace.")] = None,
    task_queue: Annotated[str, typer.Option(help="The queue to take work from.")] = "toolweave",
    deps: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="A function from a batch's caller to its deps."),
    ] = None,
    converter: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME", help="A Temporal DataConverter, such as one that encrypts."
        ),
    ] = None,
    plaintext_secrets: Annotated[
        bool,
        typer.Option(
            "--plaintext-secrets", help="Let Temporal store secrets although nothing encrypts them."
        ),
    ] = False,
    slots: Annotated[int, typer.Option(min=1, help="How many calls to take at once.")] = 100,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds that running calls get to finish, on a signal.")
    ] = 30,
    trace: Annotated[
        bool,
        typer.Option("--trace", help="Send spans over OTLP/HTTP, as the OTEL_* variables say."),
    ] = False,
) -> None:
    """Run durable batches from Temporal, until stopped."""
    try:
        import toolweave_adapters.temporal  # noqa: F401
    except ImportError as error:
        raise InputError(str(error)) from None
    from temporalio.converter import DataConverter

    orchestrator = load_orchestrator(tools or "")
    make_deps = None if deps is None else load_object(deps)
    if deps is not None and not callable(make_deps):
        raise InputError(f"--deps: {deps} is not a function of the caller")
    data_converter = DataConverter.default if converter is None else load_object(converter)
    if not isinstance(data_converter, DataConverter):
        raise InputError(f"--converter: {converter} is not a DataConverter")
    if trace:
        from toolweave import configure_tracing

        try:
            configure_tracing(service_name="toolweave-worker")
        except (ValueError, RuntimeError) as error:
            raise InputError(f"--trace: {error}") from None
    options = {
        "task_queue": task_queue,
        "deps": make_deps,
        "plaintext_secrets": plaintext_secrets,
        "max_concurrent_activities": slots,
        "graceful_shutdown_timeout": timedelta(seconds=grace),
    }
    try:
        asyncio.run(_serve(orchestrator, address, namespace, data_converter, options))
    finally:
        # The SDK's native thread may still be handing over its last answer. It cannot be joined,
        # and it aborts the process if it finds the interpreter shutting down.
        time.sleep(0.25)


async def _serve(
    orchestrator: "Orchestrator",
    address: str | None,
    namespace: str | None,
    converter: Any,
    options: dict[str, Any],
) -> None:
    from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
    from temporalio.service import RPCError

    from toolweave.lowlevel import engine_of
    from toolweave_adapters.temporal import create_worker

    try:
        config = ClientConfig.load_client_connect_config()
    except RuntimeError as error:
        raise InputError(f"Temporal's configuration: {error}") from None
    address = config["target_host"] = address or config.get("target_host") or "localhost:7233"
    config["namespace"] = namespace or config.get("namespace") or "default"
    # Left alone, the SDK's core writes its log to standard output.
    log = LoggingConfig(
        LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio"))
    )
    runtime = Runtime(telemetry=TelemetryConfig(logging=log))
    stopping = asyncio.Event()
    try:
        client = await Client.connect(**config, data_converter=converter, runtime=runtime)
        await client.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=client.namespace)
        )
        worker = create_worker(orchestrator, client, **options)
    except (RuntimeError, ValueError, RPCError) as error:
        raise InputError(f"cannot work for Temporal at {address}: {error}") from None
    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # on Windows
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    if engine_of(orchestrator).coordinator is None:
        note("With no coordinator, claims and limits across batches hold in this worker only.")
    if not orchestrator.journal.durable:
        note("The journal is in memory, so its audit records end with this worker.")
    try:
        async with worker:
            count = len(orchestrator.tools)
            note(f"Serving {count} tools on queue '{worker.task_queue}' at {address}.")
            await stopping.wait()
            note("Stopping, once the running calls have finished.")
    except RuntimeError as error:
        raise InputError(f"cannot work for Temporal at {address}: {error}") from None
