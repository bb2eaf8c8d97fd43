"""The examples, for a few steps."""

import errno
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from matplotlib.figure import Figure
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer

from benchmarks import __main__ as benchmarks
from examples import checkpoints, language_model, llama, training, vit
from examples.text import decode

TEXT = "Ein größerer Bär läuft über die Straße, und niemand wundert sich darüber. " * 60


def run(example, monkeypatch, folder, *arguments):
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # It would outlast the test.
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
    by_slot = report["share on each slot"]
    assert [sum(row) for row in by_slot] == pytest.approx([first, *rest], abs=1e-6)
    assert [sum(x > 0 for x in row) for row in by_slot] == [2 * n for n in range(len(by_slot))]
    assert first == 0 and all(0 < share < 1 for share in rest)


def test_vit(monkeypatch, tmp_path):
    assert_both_learn(run(vit, monkeypatch, tmp_path, "--steps", 6))


@pytest.mark.slow
def test_language_model_on_utf_16(monkeypatch, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode("utf-16"))
    steps = ("--steps", 10)  # With no warm-up, the GPU's larger model overshoots in its first few.
    assert_both_learn(run(language_model, monkeypatch, tmp_path, tmp_path / "text", *steps))


@pytest.mark.slow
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


FRENCH = (
    "L\u2019été dernier, nous sommes allés à la mer, où une glace coûte déjà 5 €.\r\n"
    "Les enfants ont joué sur la plage jusqu\u2019au soir, et ça leur a beaucoup plu.\r\n"
    "Après le dîner, leur grand-mère a raconté des histoires de pêcheurs et de tempêtes.\r\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "words", [TEXT, FRENCH, "Plain words.\n" * 20_000 + FRENCH], ids=["German", "French", "late"]
)
def test_the_llama_example_decodes_its_text(words, encoding):
    assert decode(words.encode(encoding), None) == words


def test_the_llama_example_refuses_a_binary_file():
    with pytest.raises(SystemExit, match=r"words\.gz is not text"):
        decode(gzip.compress(TEXT.encode(), mtime=0), "words.gz")


@pytest.mark.parametrize(
    ("example", "argument"),
    [
        (vit, f"--seed={2**64}"),
        (vit, f"--seed={2**48}"),  # It overflows only once the rank is mixed in.
        (language_model, "--seed=one"),
        (language_model, "--steps=0"),
        (language_model, f"--steps={2**64}"),
    ],
)
def test_bad_numbers(example, argument, monkeypatch, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(example, monkeypatch, tmp_path / "out", argument)
    assert f"argument {argument.split('=')[0]}: must be a" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_largest_seed(monkeypatch, tmp_path):
    report = run(vit, monkeypatch, tmp_path, "--steps", 1, "--seed", 2**32 - 1)
    assert report["held-out loss"]["without"].keys() == {"1"}


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (vit, "vit.png"),
        (language_model, "language_model.json"),
        (llama, "llama.png"),
        (benchmarks, "benchmarks.json"),
        (benchmarks, "training.png"),
    ],
)
def test_bad_output_paths_stop_before_any_work(program, name, monkeypatch, tmp_path):
    for module, work in ((training, "_train"), (llama, "load"), (benchmarks, "_machine")):
        monkeypatch.setattr(module, work, lambda *_: pytest.fail("work began"))
    (tmp_path / name).mkdir()
    with pytest.raises(SystemExit, match=f"{name}: it is a folder"):
        run(program, monkeypatch, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    (tmp_path / "file").touch()
    for folder in ("file", "file/below", "x" * 300):
        with pytest.raises(SystemExit, match="cannot write in the folder"):
            run(program, monkeypatch, tmp_path / folder)


def test_a_full_disk_leaves_the_earlier_results(monkeypatch, tmp_path):
    def fill_the_disk(figure, path, **options):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    earlier = {"vit.png": "picture", "vit.json": "numbers"}
    for name, content in earlier.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    with pytest.raises(SystemExit, match=r"cannot write .*vit\.png: No space"):
        run(vit, monkeypatch, tmp_path, "--steps", 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_benchmarks_write_only_their_report(monkeypatch, tmp_path):
    monkeypatch.setattr(benchmarks.costs, "cpu", lambda: {"ms": 1.5})
    monkeypatch.setattr(sys, "argv", ["benchmarks", "cpu", "--out", str(tmp_path)])
    benchmarks.main()
    (report,) = tmp_path.iterdir()
    assert report.name == "benchmarks.json" and json.loads(report.read_text())["cpu"] == {"ms": 1.5}


@pytest.fixture
def tiny_llama(tmp_path, request):
    folder, words = tmp_path / "model", sorted(set(TEXT.split()))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(words), "num_hidden_layers": 2, "eos_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(getattr(request, "param", "llama"), **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tiny_llama", ["llama", "olmo2", "gpt2"], indirect=True)
def test_llama(tiny_llama, monkeypatch, tmp_path):
    (tmp_path / "text").write_text(TEXT * 3, "utf-16")
    options = ("--model", tiny_llama, "--steps", 2)
    report = run(llama, monkeypatch, tmp_path / "out", tmp_path / "text", *options)
    curve = report["held-out loss"]["MoDA copy"]
    assert curve["2"] < curve["0"] == pytest.approx(report["original_loss"], abs=1e-3)


def test_the_same_fine_tune_with_no_depth(fine_tune):
    reports = fine_tune("a"), fine_tune("b", "--no-depth")
    (ours,), (stock,) = (report["held-out loss"].values() for report in reports)
    assert ours["0"] == pytest.approx(stock["0"], abs=1e-5) and stock["4"] < stock["0"]
    assert [any(report["depth share"]["after"]) for report in reports] == [True, False]


@pytest.fixture
def fine_tune(tiny_llama, monkeypatch, tmp_path):
    (tmp_path / "text").write_text(TEXT * 3)
    monkeypatch.setattr(llama, "EVALUATE_EVERY", 2)

    def fine_tune(out, *more):
        options = (tmp_path / "text", "--model", tiny_llama, "--steps", 4, *more)
        return run(llama, monkeypatch, tmp_path / out, *options)

    return fine_tune


@pytest.mark.slow
def test_an_interrupted_fine_tune_resumes(fine_tune, tmp_path):
    with pytest.raises(SystemExit, match="holds no checkpoint"):
        fine_tune("whole", "--resume")
    whole = fine_tune("whole")
    with pytest.raises(SystemExit, match="has done 4 steps"):
        fine_tune("whole", "--resume")
    with mock.patch.object(llama.Depth, "on_save", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            fine_tune("cut")
    (half_written := tmp_path / "cut/llama-checkpoints/unfinished/checkpoint-4").mkdir()
    (half_written / "trainer_state.json").write_text("{")
    with pytest.raises(SystemExit, match="unfinished run: pass --resume"):
        fine_tune("cut")
    with pytest.raises(SystemExit, match="trained with another seed"):
        fine_tune("cut", "--resume", "--seed=1")
    curves = (x["held-out loss"]["MoDA copy"] for x in (fine_tune("cut", "--resume"), whole))
    assert next(curves) == pytest.approx(next(curves), rel=1e-6)
    assert os.listdir(tmp_path / "cut/llama-checkpoints") == ["checkpoint-4"]


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def stop_at(owner, name):
    return mock.patch.object(owner, name, side_effect=KeyboardInterrupt)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 4, 6], ids=["same as a draft", "same", "higher"])
def test_a_finished_model_stays_until_the_next_is_whole(steps, fine_tune, tmp_path):
    folder = tmp_path / "out/llama-checkpoints"
    fine_tune("out", "--steps", steps)
    finished = contents(folder)
    again = ("out", "--seed=1")
    for stop, flags in (
        (stop_at(Trainer, "training_step"), ()),
        (stop_at(Trainer, "_save_rng_state"), ()),  # in the middle of the first save
        (stop_at(llama.Depth, "on_save"), ()),
        (stop_at(Trainer, "_save_rng_state"), ("--resume",)),  # and of the last
    ):
        with stop, pytest.raises(KeyboardInterrupt):
            fine_tune(*again, *flags)
        assert finished.items() <= contents(folder).items()
    fine_tune(*again, "--resume")  # It would refuse the finished run, which had another seed.
    assert os.listdir(folder) == ["checkpoint-4"]
    fine_tune(*again, "--resume", "--steps=5")
    assert os.listdir(folder) == ["checkpoint-5"]


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["unlink", "rename"])
def test_a_stop_while_one_model_replaces_another(moment, fine_tune, tmp_path):
    fine_tune("out", "--steps=2")
    with stop_at(Path, moment), pytest.raises(KeyboardInterrupt):
        fine_tune("out", "--steps=2", "--seed=1")
    with pytest.raises(SystemExit, match="checkpoints/checkpoint-2 has done 2 steps"):
        fine_tune("out", "--steps=2", "--seed=1", "--resume")
    assert os.listdir(tmp_path / "out/llama-checkpoints") == ["checkpoint-2"]


@pytest.mark.slow
def test_a_fine_tune_deletes_only_its_own_files(fine_tune, tmp_path):
    folder = tmp_path / "out/llama-checkpoints"
    fine_tune("out", "--steps=2")
    for name in ("checkpoint-2-best", "checkpoint-02", "checkpoint-99"):
        shutil.copytree(folder / "checkpoint-2", folder / name)
    for name in ("checkpoint-1.zip", "checkpoint-7", "checkpoint-2/notes"):
        (folder / name).write_text("mine")
    for step, state in {8: [], 9: {"global_step": 9, "max_steps": 10, "log_history": [{}]}}.items():
        (folder / f"checkpoint-{step}").mkdir()
        (folder / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    theirs = {x: data for x, data in contents(folder).items() if x.parts[0] != "checkpoint-2"}
    fine_tune("out", "--steps=2", "--seed=1")
    fine_tune("out", "--seed=1", "--resume")
    left = {x: data for x, data in contents(folder).items() if x.parts[0] != "checkpoint-4"}
    assert left == theirs | {Path("checkpoint-2.kept-1/notes"): b"mine"}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_delete_only_their_own_files(tmp_path):
    model = torch.nn.Linear(2, 2)
    saved = checkpoints.Checkpoints(tmp_path, model, torch.optim.AdamW(model.parameters()), {})
    saved.save({1: 0.5})
    for name in ("step-1.bak", "step-01", "step-best"):
        shutil.copytree(tmp_path / "step-1", tmp_path / name)
    for name in ("step-1.zip", "step-9", "step-1/notes"):
        (tmp_path / name).write_text("mine")
    theirs = {x: data for x, data in contents(tmp_path).items() if x.parts[0] != "step-1"}
    assert saved.resume() == {1: 0.5}
    saved.save({1: 0.5, 2: 0.25})
    assert saved.resume() == {1: 0.5, 2: 0.25}
    left = {x: data for x, data in contents(tmp_path).items() if x.parts[0] != "step-2"}
    assert left == theirs | {Path("step-1/notes"): b"mine"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "vit"}', "Unrecognized configuration class"),
        ("model.safetensors", "cut short", ".*header"),
    ],
)
def test_bad_models(name, content, message, tiny_llama):
    (tiny_llama / name).write_text(content)
    with pytest.raises(SystemExit, match=f"cannot load the model .*: {message}"):
        llama.load(str(tiny_llama))
