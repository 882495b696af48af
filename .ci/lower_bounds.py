"""Prints the requirements of the package and its tests, each pinned to its lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
requirements = project["dependencies"]
for extra in ("test", "plink", "dask", "cholmod"):
    requirements += project["optional-dependencies"][extra]
print("\n".join(requirements).replace(">=", "=="))
