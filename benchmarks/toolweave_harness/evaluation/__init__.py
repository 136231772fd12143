"""Scoring a model's tool calls, and the safety of running them."""
