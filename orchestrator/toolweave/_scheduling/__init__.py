"""Decides when a call may go: the scheduler within one batch, and the gate across batches."""
