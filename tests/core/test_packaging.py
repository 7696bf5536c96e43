"""An installed Tiltyard has every file that one in a checkout has, and the versions that were tested."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_every_file_that_is_no_module_is_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["tiltyard"]
    package = ROOT / "src/tiltyard"
    listed = {file for pattern in ("**/*.py", "**/__pycache__/*", "**/.*", *patterns) for file in package.glob(pattern)}
    assert {file for file in package.rglob("*") if file.is_file()} - listed == set()


def test_every_dependency_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for listed in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, listed):
            name = canonicalize_name(requirement.name)
            assert name == "tiltyard" or pins[name] in requirement.specifier
