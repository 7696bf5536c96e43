import os
import subprocess
import sys

import tiny

SCRIPT = """
import platform, sys
import torch, transformers.modeling_utils, peft, psutil, filelock  # These have ways of their own on Windows.
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "grp", "termios", "readline"]))
platform.system = lambda: "Windows"
from tiltyard.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def test_training_and_its_duel_need_no_unix_module_and_no_utf8_locale(llama, tmp_path):
    rows = [row | {"prompt": f"\u65e5\u672c {row['prompt']}"} for row in tiny.sums()]
    words = [
        "sft",
        "--model",
        llama,
        "--data",
        tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "--out",
        tmp_path / "run",
    ]
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", SCRIPT, *words], env=os.environ | ascii_only, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    assert "\u65e5\u672c" in (tmp_path / "run/duel/report.html").read_text(encoding="utf-8")
