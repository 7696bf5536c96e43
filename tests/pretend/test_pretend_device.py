"""Starts the tests of on_device.py, which need a process of their own."""

import subprocess
import sys
from pathlib import Path


def test_every_command_runs_on_a_pretend_device(tmp_path):
    tests = Path(__file__).with_name("on_device.py")
    options = ["-q", "--disable-plugin-autoload", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    command = [sys.executable, "-m", "pytest", *options, tests]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
