"""python -m moda_dispatch"""

import math
import os
import subprocess
import sys

import pytest

from moda_dispatch import Backend, moda
from moda_dispatch.__main__ import main
from tests.harness import ON_GPU


def test_reports_every_backend():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "moda_dispatch"]
    process = subprocess.run(command, env=environment, text=True, capture_output=True)
    output = process.stdout
    assert process.returncode == 0, output + process.stderr
    assert all(f"\n  {name} " in output for name in ("flash", "cudnn", "triton", "torch"))
    assert all(f"\n{name}_attention: " in output for name in ("moda", "gla", "hstu"))
    assert output.count(" ms  ok") == output.count("can run") >= (7 if ON_GPU else 3)


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_fails_on_a_mismatch(factor, monkeypatch, capsys):
    right = moda.REGISTRY.backends["torch"]
    wrong = Backend("torch", lambda call: (right.run(call)[0] * factor, None), right.objections)
    monkeypatch.setattr(moda.REGISTRY, "backends", {"torch": wrong})
    monkeypatch.setenv("MODA_BACKEND", "torch")
    assert main() == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_a_misspelt_backend_is_a_message(monkeypatch, capsys):
    monkeypatch.setenv("MODA_BACKEND", "tritan")
    assert main() == 2
    assert "MODA_BACKEND must name" in capsys.readouterr().err
