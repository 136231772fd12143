"""Makes the observer of a batch that has a tracer or a meter provider."""

from .observer import Observer

observe = Observer
