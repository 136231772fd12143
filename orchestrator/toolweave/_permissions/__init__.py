"""Decides whether a call may run: scopes, the application's policy, and a person's approval."""
