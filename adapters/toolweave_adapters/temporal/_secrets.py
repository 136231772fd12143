"""Keeps secrets out of Temporal's history, unless that is encrypted or the application agrees."""

from temporalio.client import Client

from toolweave.lowlevel import Engine, listing


def refuse_plaintext_secrets(engine: Engine, client: Client) -> None:
    """Raise `ValueError` if a tool takes or returns a secret, and the client has no codec."""
    if engine.config.has_secrets and client.data_converter.payload_codec is None:
        tools = engine.config.tools.values()
        names = [one.name for one in tools if one.secrets or one.sensitive or one.returns_secrets]
        raise ValueError(
            f"these tools take or return secrets, which Temporal would store unencrypted: "
            f"{listing(names)}. Connect with a DataConverter whose payload_codec encrypts, or "
            "accept it with plaintext_secrets=True (for the worker command, --plaintext-secrets)"
        )
