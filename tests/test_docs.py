"""The manual's commands, links and public names, against the real ones."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
from mkdocs.commands.build import build
from mkdocs.config import load_config
from released import surface

from tiltyard.cli.main import app
from tiltyard.cli.robot import normalise_flags
from tiltyard.scoring.metrics import METRICS
from tiltyard.scoring.resolve import LIKELIHOODS, ROW_METRICS
from tiltyard.scoring.rewards import REWARDS
from tiltyard.scoring.score_metric import MAE
from tiltyard.scoring.set_metrics import SET_METRICS
from tiltyard.scoring.span_scorer import SPAN_F1

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def commands(page):
    for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if "tiltyard" in words and words[0] != "python":
                yield words[words.index("tiltyard") + 1 :]


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_a_documented_command_parses(words):
    words = [word for word in words if word != "--dry-run"]
    given = normalise_flags(words) if words[:2] == ["robot", "train"] else words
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


def test_the_site_builds_without_warnings_and_lists_every_flag_and_name(tmp_path):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path)))
    flags, names = ((tmp_path / page / "index.html").read_text() for page in ("commands", "python"))
    for kind, *words in map(str.split, surface.facts()):
        if kind == "name":
            assert words[0].rpartition(".")[2] + "</h3>" in names
        elif kind == "default" and words[0] == "tiltyard":
            flag = next(at for at, word in enumerate(words) if word.endswith(":"))
            section = flags.partition(f">{' '.join(words[:flag])}</h2>")[2].partition("<h2")[0]
            assert f"<code>{words[flag][:-1]}</code>" in section


def test_the_reading_order_names_files_that_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 10 and [name for name in named if not (ROOT / "src/tiltyard" / name).exists()] == []


def test_every_metric_is_in_the_table():
    table = (ROOT / "docs/metrics.md").read_text().partition("\n## ")[0]
    listed = re.findall(r"`([\w-]+(?::LABEL)?)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert sorted(listed) == sorted(
        [*LIKELIHOODS, *METRICS, *REWARDS, *ROW_METRICS, *SET_METRICS, MAE, SPAN_F1, "--metric"]
    )


def test_the_python_on_the_page_about_own_methods_runs(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-method.md").read_text(), re.DOTALL))
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums())
    exec(code.replace(MODEL, str(llama)).replace("examples/dates.csv", str(data)), scope := {})
    assert (scope["result"].steps, len(scope["reply"].ids)) == (3, 8)


def test_the_tutorial_prints_what_it_shows(cli, llama, tmp_path, monkeypatch):
    """A tiny model gives other numbers and verdicts, so each line shown is compared with those left out."""

    def shape(line):
        line = re.sub(r"^(go|no-go|inconclusive): .*?\. On", "", line.rstrip("."))
        line = re.sub(r"(?<=\))\. (About|The two|The challenger is no|The king is the start|By exact).*", "", line)
        line = re.sub(r"(?<=^The winner is ).*(?=, in )|(?<=%) for (n-grams|giving every).*", "", line)
        return re.sub(r"[-+]?\d[\d,.]*(e[-+]\d+)?", "0", line).rstrip(".")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tiltyard.search.lineup.SMALL_ENCODER", "./no-such-encoder")
    shutil.copytree(ROOT / "examples", "examples")
    page = (ROOT / "docs/tutorial.md").read_text()
    steps = re.findall(r"```bash\n(tiltyard .*?)```\s+```text\n(.*?)```", page, re.DOTALL)
    assert len(steps) == len(list(commands(ROOT / "docs/tutorial.md"))) >= 4
    for command, shown in steps:
        words = shlex.split(command.replace("\\\n", " ").replace(MODEL, str(llama)))[1:]
        code, out, err = cli(*words)
        assert code == 0 or (words[0], code) == ("duel", 2), err
        # What the tiny model says in a chat is its own.
        lines = [line for line in shown.splitlines() if not line.endswith("...") and words[0] != "chat"]
        printed = set(map(shape, (out + err).splitlines()))
        assert out.strip() and [line for line in lines if shape(line) not in printed] == []


@pytest.mark.parametrize("name", ["tiltyard", "tiltyard.chess", "tiltyard.agent", "tiltyard.robot"])
def test_the_public_surface_is_listed(name):
    [row] = re.findall(rf"^\| `{name}` \| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", row)) == sorted(importlib.import_module(name).__all__)
