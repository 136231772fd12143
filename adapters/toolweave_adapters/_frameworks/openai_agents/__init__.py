"""What `weave` is made of.

The OpenAI Agents SDK has no place for code around a turn's calls, and hands the application's own
tools, guardrails and hooks to its callbacks. So those objects stay where they are, and a few of
their public attributes are intercepted (`intercept.py`). For an agent that is not woven, they
behave as before.
"""
