import json
import re
import subprocess
import sys

import pytest
import tiny

import tiltyard
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.recipes.demo import orders


def test_help_does_not_import_torch():
    script = (
        "import sys; from tiltyard.cli.main import _COMMANDS, main\n"
        "assert not any(main([*words, '--help']) for words in [[], *([name] for name in _COMMANDS)])\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--lora-r" in done.stdout


def test_every_public_name_imports():
    assert all(callable(getattr(tiltyard, name)) for name in tiltyard.__all__)


def test_the_main_job_from_the_command_line(cli, llama, tmp_path):
    data, run, export = tiny.write_rows(tmp_path / "sums.jsonl", tiny.sums(60)), tmp_path / "run", tmp_path / "export"
    code, out, _ = cli("inspect", "--model", llama, "--data", data, "--json")
    assert (code, json.loads(out)["rows"], json.loads(out)["dropped"]) == (0, 60, 0)
    assert "assistant\n[[0<|im_end|>]]" in cli("inspect", "--model", llama, "--data", data)[1]

    flags = ["--lr", "5e-3", "--holdout", "0.2", "--no-shuffle", "--lora-targets", "q_proj,up_proj", "--cpu", "--json"]
    code, out, _ = cli("sft", "--model", llama, "--data", data, "--out", run, "--metric", "loss", *flags)
    assert (code, json.loads(out)["verdict"]) == (0, "go")
    assert "tiltyard sft --model" in (run / "report.html").read_text()
    assert cli("export", "--adapter", run, "--out", export)[0] == 0
    assert cli("check", "--path", export, "--genesis", llama)[0] == 0

    def duel(challenger, king, name):
        sides = ["--challenger", challenger, "--king", king, "--metric", "loss"]
        code, out, _ = cli("duel", *sides, "--data", run / "holdout.jsonl", "--out", tmp_path / name, "--json")
        assert {"n", "challenger", "king", "difference", "interval"} <= json.loads(out).keys()
        return code, json.loads(out)["verdict"]

    assert duel(export, llama, "won") == (0, "go")
    assert duel(llama, export, "lost") == (2, "no-go")
    assert duel(llama, llama, "tied") == (2, "inconclusive")
    (export / "tokenizer.json").write_text("{}")
    assert cli("check", "--path", export, "--genesis", llama)[0] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epoch", "2"], "--epochs"),
        (["--lr", "fast"], "--lr"),
        (["--batch-size", "0"], "--batch-size"),
        (["--metric", "exakt"], "Did you mean 'exact'"),
        (["--metric", "json"], "No row has a reference"),
        (["--lora-targets", "qproj"], "Did you mean 'q_proj'"),
        (["--holdout", "24"], "leaves none"),
        (["--max-seq-len", "5"], "24 rows longer than 5 tokens"),
        (["--eval-data", "missing.jsonl"], "missing.jsonl does not exist"),
    ],
)
def test_an_error_exits_1_with_its_remedy_and_writes_nothing(cli, llama, tmp_path, flags, message):
    data = tiny.write_rows(tmp_path / "sums.jsonl", [row | {"answer": "yes"} for row in tiny.sums()])
    code, out, err = cli("sft", "--model", llama, "--data", data, "--out", tmp_path / "run", *flags)
    assert (code, out) == (1, "")
    assert message in err
    assert not (tmp_path / "run").exists()


def test_the_demo_runs_whole_and_duels_on_unseen_orders(cli, llama, tmp_path):
    assert len({row["answer"] for row in orders(300)}) == 300
    code, out, _ = cli("demo", "--model", llama, "--out", tmp_path, "--json")
    result = json.loads(out)
    assert (code, result["duel"]["n"], len(result["examples"])) == (2, 60, 3)  # A tiny model cannot learn it.
    assert not any("training data" in warning for warning in result["duel"]["warnings"])


def test_help_opens_with_the_few_main_flags_and_loses_none(cli):
    printed = cli("sft", "--help")[1]
    main, rest = printed.split("╰", 1)
    assert "--king " in main and len(re.findall(r"^│ +\*? +--", main, re.MULTILINE)) <= 12
    assert "Other options" not in rest
    listed = re.findall(r"^│ (?:[* ]  )?--(?!no-)([\w-]+)", printed, re.MULTILINE)
    assert sorted(listed) == sorted(["json", *(name.replace("_", "-") for name in FinetuneSettings.model_fields)])
