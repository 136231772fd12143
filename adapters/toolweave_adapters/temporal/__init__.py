"""Batches that outlive their process: each is a Temporal workflow, and each call an activity."""

from .._common.extras import needs_extra

with needs_extra("temporal"):
    from ._client import TemporalOrchestrator
    from ._worker import create_worker
    from ._workflow import BatchWorkflow

__all__ = ["BatchWorkflow", "TemporalOrchestrator", "create_worker"]
