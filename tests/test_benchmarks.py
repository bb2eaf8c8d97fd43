"""The benchmarks reach into the layers, and no other test would notice if they lost their grip."""

from benchmarks import model


def test_the_training_steps_check_passes_on_a_tiny_model(monkeypatch):
    for name, value in {"TOKENS": 6, "VOCABULARY": 50, "CHECKED_LAYERS": 3}.items():
        monkeypatch.setattr(model, name, value)
    monkeypatch.setattr(model.contenders, "depth_free_calls", lambda causal: {})
    monkeypatch.setattr(model.contenders, "peer", lambda name: None)
    model.check(model.Run(layers=3, dim=128, ffn=32, batch=1, device="cpu"))
