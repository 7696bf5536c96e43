"""The commands, flags, keys, functions and result fields of each release still work, or the changelog says otherwise.

A release adds its own list to the fixtures, and no list is ever edited.
"""

import json
import re
from pathlib import Path

import pytest
import tiny
from released import surface

import tiltyard

LISTS = sorted((Path(__file__).parents[1] / "fixtures").glob("surface-*.txt"))
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


@pytest.fixture(scope="module")
def today():
    return surface.promises(surface.facts())


def unannounced(gone, changelog):
    """Return the lost promises whose last name is not in backticks under a heading "Removed"."""
    sections = re.findall(r"^### Removed\n(.*?)(?=^#|\Z)", changelog, re.MULTILINE | re.DOTALL)
    announced = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", "".join(sections)))))
    names = {line: re.findall(r"[\w-]+", line.partition(") ")[0])[-1] for line in gone}
    return sorted(line for line in gone if names[line] not in announced)


def test_nothing_released_has_gone_without_a_line_in_the_changelog(today):
    released = surface.promises(line for path in LISTS for line in path.read_text().splitlines())
    kinds = {line.partition(" ")[0] for line in released}
    assert kinds >= {"name", "parameter", "field", "method", "command", "flag", "choice", "key", "metric"}
    assert unannounced(released - today, CHANGELOG) == []


def test_a_lost_name_is_noticed_and_a_changed_default_is_not(today, monkeypatch):
    monkeypatch.setattr(tiltyard, "__all__", [name for name in tiltyard.__all__ if name != "king"])
    monkeypatch.setattr(tiltyard.demo, "__defaults__", ("elsewhere", *tiltyard.demo.__defaults__[1:]))
    gone = today - surface.promises(surface.facts())
    assert "name tiltyard.king" in gone
    assert all("tiltyard.king" in line for line in gone)


def test_only_the_section_on_removals_excuses_a_loss():
    gone = ["flag tiltyard sft --int8", "flag tiltyard sft --lr", "parameter tiltyard.king(restore) at 1"]
    changelog = "### Removed\n\n- `sft --int8` and `king(restore)`.\n\n### Training\n\n- `--lr` is higher.\n"
    assert unannounced(gone, changelog) == ["flag tiltyard sft --lr"]


def test_json_that_no_result_class_describes_keeps_its_keys(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tiltyard, "publish", lambda *_, **__: "address", raising=False)
    assert json.loads(cli("publish", tmp_path, "--repo", "a/b", "--json")[1]) == {"url": "address"}
    tiltyard.duel(llama, llama, tiny.sums(2), tmp_path)
    assert json.loads(cli("report", tmp_path, "--json")[1]) == {"report": str(tmp_path / "report.html")}
    [turn] = json.loads(cli("chat", "--model", llama, "--prompt", "Hi", "--max-new-tokens", 1, "--json")[1])["turns"]
    assert (turn["message"], turn["replies"][0].keys() >= {"model", "text", "cut_short"}) == ("Hi", True)
