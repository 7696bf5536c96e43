import subprocess
import sys
from pathlib import Path


def test_runs_killed_at_random_moments_end_as_unbroken_ones():
    script = Path(__file__).parents[2] / "benchmarks/soak.py"
    done = subprocess.run([sys.executable, script, "--kills", "6"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[:2]) == (0, ["6", "kills;"]), done.stdout + done.stderr
