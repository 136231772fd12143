"""Turns a function and its options into a `Tool`, and validates the arguments of a call to it."""
