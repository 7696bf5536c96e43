"""An installed Tiltyard has every file that one in a checkout has."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_file_that_is_no_module_is_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["tiltyard"]
    package = ROOT / "src/tiltyard"
    listed = {file for pattern in ("**/*.py", "**/__pycache__/*", "**/.*", *patterns) for file in package.glob(pattern)}
    assert {file for file in package.rglob("*") if file.is_file()} - listed == set()
