"""The private names of opentelemetry-api that are read to skip its search of the environment."""

import importlib

import pytest

from toolweave._telemetry.providers import METERS, TRACES


@pytest.mark.parametrize("where", [TRACES, METERS])
def test_the_names_still_exist(where):
    module, getter, variable = where
    assert {getter, variable} <= vars(importlib.import_module(module)).keys()
