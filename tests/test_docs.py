"""The manual's commands, links and public names, against the real ones."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from tiltyard.cli.main import app
from tiltyard.cli.robot import respelled

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if "tiltyard" in words and words[0] != "python":
                yield words[words.index("tiltyard") + 1 :]


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_a_documented_command_parses(words):
    words = [word for word in words if word != "--dry-run"]
    given = respelled(words) if words[:2] == ["robot", "train"] else words
    assert callable(app.parse_args(given, exit_on_error=False, print_error=False)[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, heading = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], link


@pytest.mark.parametrize("name", ["tiltyard", "tiltyard.chess", "tiltyard.agent", "tiltyard.robot"])
def test_the_public_surface_is_listed(name):
    [row] = re.findall(rf"^\| `{name}` \| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", row)) == sorted(importlib.import_module(name).__all__)
