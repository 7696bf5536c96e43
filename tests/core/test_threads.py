"""Threads give way to other programs, unless the user has said otherwise."""

import os
import subprocess
import sys

import pytest
import torch

from tiltyard.models.hardware import choose_hardware


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")]
)
def test_spinning_is_limited_before_torch_is_imported(given, expected):
    script = "import os, sys, tiltyard; print(os.environ.get('GOMP_SPINCOUNT'), 'torch' in sys.modules)"
    inherited = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=inherited | given, text=True)
    assert printed.split() == [expected, "False"]


def test_a_containers_limit_caps_the_threads_unless_the_user_chose(monkeypatch):
    chosen = []
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    choose_hardware(cpu=True)
    assert chosen == []
    monkeypatch.delenv("OMP_NUM_THREADS")
    choose_hardware(cpu=True)
    assert chosen == [3]
