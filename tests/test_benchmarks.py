"""The benchmarks reach into the layers, and no other test would notice if they lost their grip."""

import math

import pytest
import torch

from benchmarks import corpus, model, plot, worth


def test_the_training_steps_check_passes_on_a_tiny_model(monkeypatch):
    for name, value in {"VOCABULARY": 50, "CHECKED_LAYERS": 3}.items():
        monkeypatch.setattr(model, name, value)
    monkeypatch.setattr(model.contenders, "depth_free_calls", lambda causal: {})
    monkeypatch.setattr(model.contenders, "peer", lambda name: None)
    model.check(model.Run(layers=3, dim=128, ffn=32, batch=1, device="cpu", tokens=6))


WORDS = "".join(f"Zeile {n} über die Brücke, {n * n}.\n" for n in range(400))


@pytest.mark.slow
def test_the_worth_suite_trains_every_variant_and_repeats_no_row(monkeypatch, tmp_path):
    pytest.importorskip("tokenizers")
    sizes = {"LAYERS": 6, "DIM": 16, "VOCABULARY": 300, "BATCH": 2, "TOKENS": 8, "STEPS": 5}
    sizes |= {"HELD_OUT_BATCHES": 2, "POST_NORM_FACTORS": (0.0, 1.0)}
    for name, value in (sizes | {"BLOCK": worth.BLOCK | {"ffn": 16}}).items():
        monkeypatch.setattr(worth, name, value)
    monkeypatch.setattr(corpus.text, "decode", lambda data, path: data.decode())
    (path := tmp_path / "text").write_bytes(WORDS.encode())
    rows, seen, loss = worth.rows_of(path), {}, worth.Trainer.loss

    def spy(trainer, text):
        seen.setdefault(trainer, []).extend(map(tuple, text.tolist()))
        return loss(trainer, text)

    monkeypatch.setattr(worth.Trainer, "loss", spy)
    report = worth.losses(rows, "post-norm")
    assert all(len(set(each)) == len(each) for each in seen.values())
    assert report["rates times"] == 1 and len(set(report["loss"].values())) == len(worth.VARIANTS)
    assert max(report["loss"].values()) < math.log(300)
    pytest.importorskip("matplotlib")
    report["cost"] = dict.fromkeys(worth.VARIANTS, 1.0)
    plot.loss_against_cost({"a": report}, "a GPU", tmp_path / "worth.png")
    assert (tmp_path / "worth.png").read_bytes().startswith(b"\x89PNG")


def test_a_text_gives_the_same_tokens_however_it_was_saved(tmp_path):
    pytest.importorskip("tokenizers"), pytest.importorskip("chardet")
    found = []
    for encoding, newline in (("utf-8", "\n"), ("utf-16", "\r\n"), ("utf-8-sig", "\r\n")):
        (path := tmp_path / "text").write_text(WORDS, encoding, newline=newline)
        found.append(corpus.tokens(path, 500, 300))
    assert all(torch.equal(x, found[0]) for x in found)
    with pytest.raises(SystemExit, match=r"text is too short: it has \d+ tokens, and 99999 are"):
        corpus.tokens(path, 99_999, 300)
