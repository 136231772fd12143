"""Runs a test on trio's self-advancing clock, so that durations are exact and cost nothing."""

import functools

import trio
import trio.testing


def virtual(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        clock = trio.testing.MockClock(autojump_threshold=0)
        return trio.run(functools.partial(test, *args, **kwargs), clock=clock)

    return run
