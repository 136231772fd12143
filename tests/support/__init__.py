"""Servers, tools and shorthand that the tests share."""
