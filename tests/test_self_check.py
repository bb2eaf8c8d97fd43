"""python -m moda_dispatch"""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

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
    assert process.stderr == ""
    assert all(f"\n  {name} " in output for name in ("flash", "cudnn", "triton", "torch"))
    assert all(f"\n{name}_attention: " in output for name in ("moda", "gla", "hstu"))
    assert output.count(" ms  ok") == output.count("can run") >= (7 if ON_GPU else 3)


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_fails_on_a_mismatch(factor, monkeypatch, capsys):
    right = moda.REGISTRY.backends["torch"]
    wrong = Backend("torch", lambda call: (right.run(call)[0] * factor, None), right.objections)
    monkeypatch.setattr(moda.REGISTRY, "backends", {"torch": wrong})
    monkeypatch.setattr(moda.REGISTRY, "estimates", lambda call: {})
    monkeypatch.setenv("MODA_BACKEND", "torch")
    assert main() == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_a_misspelt_backend_is_a_message(monkeypatch, capsys):
    monkeypatch.setenv("MODA_BACKEND", "tritan")
    assert main() == 2
    assert "MODA_BACKEND must name" in capsys.readouterr().err


@pytest.mark.parametrize("fails", [False, True])
def test_run_sh_shows_pip_only_if_it_fails(fails, tmp_path):
    root, programs = Path(__file__).parents[1], tmp_path / ".venv/bin"
    shutil.copytree(root / "scripts", tmp_path / "scripts")
    for name in ("run.sh", "pyproject.toml"):
        shutil.copy(root / name, tmp_path)
    programs.mkdir(parents=True)
    (programs / "activate").write_text(f'PATH="{programs}:$PATH"')
    pip = f"echo Collecting; echo complaint >&2; exit {int(fails)}"
    for name, script in {"pip": pip, "python": "echo report"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    first, second = (
        subprocess.run(["bash", tmp_path / "run.sh"], text=True, capture_output=True)
        for _ in range(2)
    )
    assert (first.returncode, first.stdout) == ((1, "") if fails else (0, "report\n"))
    assert "complaint" in first.stderr if fails else first.stderr.count("\n") == 1
    assert second.stderr == (first.stderr if fails else "")
