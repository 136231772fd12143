"""Reads a model provider's response, runs its calls, and writes the messages that go back."""
