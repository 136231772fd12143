import pytest


@pytest.fixture
def loopback_only(monkeypatch):
    """Keeps the SDKs from a proxy, and boto3 from looking for an instance's credentials."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
