"""Prints the floors of pyproject.toml as exact pins: those of the `core`, or of the `extras`."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
(everything,) = extras["all"]
lines = {
    "core": project["dependencies"],
    "extras": [line for extra in Requirement(everything).extras for line in extras[extra]],
}[sys.argv[1]]
for requirement in map(Requirement, lines):
    floors = [one.version for one in requirement.specifier if one.operator == ">="]
    if not floors:
        sys.exit(f"{requirement} has no floor in pyproject.toml")
    print(f"{requirement.name}=={floors[0]}")
