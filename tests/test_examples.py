"""The examples, for a few steps."""

import json
import os
import subprocess
import sys

import pytest

from examples import language_model, llama, vit

TEXT = "Ein größerer Bär läuft über die Straße, und niemand wundert sich darüber. " * 60


def run(example, monkeypatch, folder, *arguments):
    monkeypatch.setattr(sys, "argv", ["example", "--out", str(folder), *map(str, arguments)])
    example.main()
    (report,) = folder.glob("*.json")
    assert report.with_suffix(".png").stat().st_size > 0
    return json.loads(report.read_text())


def assert_both_learn(report):
    assert report["held-out loss"].keys() == {"with depth", "without"}
    for curve in report["held-out loss"].values():
        first, *_, last = curve.values()
        assert last < first
    first, *rest = report["depth share"]["after"]
    assert first == 0 and all(0 < share < 1 for share in rest)


def test_vit(monkeypatch, tmp_path):
    assert_both_learn(run(vit, monkeypatch, tmp_path, "--steps", 6))


def test_language_model_on_utf_16(monkeypatch, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode("utf-16"))
    assert_both_learn(run(language_model, monkeypatch, tmp_path, tmp_path / "text", "--steps", 3))


def test_language_model_under_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "examples.language_model", "--steps=3", f"--out={tmp_path}"]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert_both_learn(json.loads((tmp_path / "language_model.json").read_text()))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "cannot read .*missing: No such file"),
        (".", "cannot read .*: Is a directory"),
        ("empty", "empty is empty"),
        ("short", r"short is too short: it has 5 bytes, and \d+ are needed"),
    ],
)
def test_bad_text_files(name, message, monkeypatch, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("hello")
    with pytest.raises(SystemExit, match=message):
        run(language_model, monkeypatch, tmp_path / "out", tmp_path / name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_the_llama_example_decodes_its_text(encoding):
    assert llama.decode(TEXT.encode(encoding), None) == TEXT
