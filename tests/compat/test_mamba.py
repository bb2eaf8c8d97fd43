"""Mamba-2's scan, against transformers' plain PyTorch path."""

import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.mamba2 import modeling_mamba2

from moda_dispatch.compat import mamba_chunk_scan_combined
from tests.harness import DEVICE, OWN_BACKENDS, needs_hopper

plain = getattr(modeling_mamba2, "mamba2_chunk_scan", None)
pytestmark = pytest.mark.skipif(plain is None, reason="needs a newer transformers")
SHAPES = {"x": (2, 41, 4, 8), "dt": (2, 41, 4), "A": (4,), "B": (2, 41, 2, 16), "C": (2, 41, 2, 16)}
SHAPES |= {"D": (4,), "dt_bias": (4,), "initial_states": (2, 4, 8, 16)}


def inputs():
    torch.manual_seed(0)
    given = {name: torch.randn(shape, device=DEVICE) for name, shape in SHAPES.items()}
    given["A"] = -given["A"].exp()
    return {name: x.requires_grad_() for name, x in given.items()}


def scan(function, given, **options):
    x, rest = given["x"], {name: x for name, x in given.items() if name != "x"}
    return function(x, **{"chunk_size": 16, "dt_softplus": True} | rest | options)


def assert_close(got, expected, tolerance=1e-4):
    for value, exact in zip(got, expected, strict=True):
        assert value.shape == exact.shape
        assert (value - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("options", [{}, {"dt_softplus": False, "dt_limit": (0.1, 0.9)}], ids=str)
def test_results_and_gradients(backend, options, monkeypatch):
    monkeypatch.setenv("MODA_BACKEND", backend)
    given, found = inputs(), []
    for function in (mamba_chunk_scan_combined, plain):
        out, states = scan(function, given, return_final_states=True, **options)
        loss = out.sin().sum() + states.cos().sum()
        found.append([out, states, *torch.autograd.grad(loss, [*given.values()])])
    assert_close(*found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_steps_in_16_bits(dtype):
    given = inputs() | {"D": None, "initial_states": None}
    given |= {"dt": given["dt"] - 14, "C": given["C"] * 1e3}
    given |= {name: given[name].to(dtype) for name in "xBC"}
    out = scan(mamba_chunk_scan_combined, given)
    assert out.dtype == dtype
    assert_close([out], [scan(plain, given)], 2 * torch.finfo(dtype).eps)


def test_z_and_a_skip_for_each_channel():
    given, z, skip = inputs(), *(torch.randn(x, device=DEVICE) for x in (SHAPES["x"], (4, 8)))
    expected = (scan(plain, given | {"D": None}) + skip * given["x"]) * F.silu(z)
    assert_close([scan(mamba_chunk_scan_combined, given | {"D": skip}, z=z)], [expected])


def test_seq_idx_keeps_sequences_apart():
    given, seq_idx = inputs(), (torch.arange(41, device=DEVICE) >= 19).int().expand(2, -1)
    first, second = (
        given | {name: given[name][:, tokens] for name in ("x", "dt", "B", "C")}
        for tokens in (slice(19), slice(19, None))
    )
    expected = torch.cat([scan(plain, first), scan(plain, second | {"initial_states": None})], 1)
    assert_close([scan(mamba_chunk_scan_combined, given, seq_idx=seq_idx)], [expected])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"return_varlen_states": True}, ValueError, "return_varlen_states must be False"),
        ({"cu_seqlens": torch.tensor([0, 41])}, ValueError, "pass seq_idx too"),
        ({"cu_seq_lens_q": torch.tensor([0, 41])}, ValueError, "pass seq_idx too"),
        ({"softplus": True}, TypeError, "unexpected argument 'softplus'"),
        ({"dt_softplus": "False"}, TypeError, "dt_softplus must be True or False"),
        ({"dt_limit": (1.0, 0.1)}, ValueError, "the lower first"),
        ({"dt_limit": (0, float("nan"))}, ValueError, "dt_limit must be two numbers"),
        ({"dt_limit": None}, ValueError, "dt_limit must be two numbers"),
        ({"x": torch.zeros(SHAPES["x"]).int()}, TypeError, "x must have a floating-point"),
        ({"D": torch.zeros(4, device=DEVICE).cfloat()}, TypeError, "D must have a floating-point"),
        ({"A": torch.zeros(1, device=DEVICE)}, ValueError, r"A must be \[H\] = \[4\]"),
        ({"initial_states": torch.zeros(2, 4, 16, 8)}, ValueError, r"= \[2, 4, 8, 16\]"),
        (dict.fromkeys("BC", torch.zeros(2, 41, 3, 16, device=DEVICE)), ValueError, "must divide"),
    ],
)
def test_what_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        scan(mamba_chunk_scan_combined, inputs() | change)


def test_on_the_meta_device():
    out = scan(mamba_chunk_scan_combined, {name: x.to("meta") for name, x in inputs().items()})
    assert out.is_meta and out.shape == SHAPES["x"]


def test_compiled():
    given, compiled = (
        inputs(),
        torch.compile(mamba_chunk_scan_combined, fullgraph=True, backend="aot_eager"),
    )
    outs = [scan(function, given) for function in (compiled, plain)]
    assert_close(*([x, *torch.autograd.grad(x.sin().sum(), [*given.values()])] for x in outs))


def test_it_takes_every_keyword_that_transformers_declares():
    given, unset = inputs(), dict.fromkeys(transformers.utils.TransformersKwargs.__annotations__)
    assert_close([scan(mamba_chunk_scan_combined, given, **unset)], [scan(plain, given)])


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
HYBRID = ATTENTION | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16}
HYBRID["mamba_chunk_size"] = 8
FAMILIES = {
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 16, "chunk_size": 8},
    "bamba": HYBRID | {"attn_layer_indices": [1]},
    "falcon_h1": HYBRID | {"mamba_d_ssm": 64},
    "granitemoehybrid": HYBRID | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "zamba2": ATTENTION | {"layers_block_type": ["mamba", "hybrid"], "chunk_size": 8},
    "nemotron_h": ATTENTION | {"layers_block_type": ["mamba", "attention"], "chunk_size": 8},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_generates_on_it(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    module = importlib.import_module(type(model).__module__)
    ids = torch.randint(3, 50, (2, 13), device=DEVICE)

    def results():
        passed_on = {"num_items_in_batch": 24, "shift_labels": ids, "token_type_ids": ids * 0}
        loss = model.train()(ids, labels=ids, use_cache=False, **passed_on).loss
        grads = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        logits = model.eval().generate(ids, do_sample=False, **options).logits
        return [loss, torch.cat([x.flatten() for x in grads]), torch.stack(logits)]

    expected = results()
    with mock.patch.object(module, "mamba2_chunk_scan", wraps=mamba_chunk_scan_combined) as spy:
        assert_close(results(), expected)
    assert spy.call_count >= 2


@needs_hopper
def test_a_model_of_the_usual_head_size_takes_the_scan_for_hopper():
    from moda_backends.gla import hopper, launchers

    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 256, "num_heads": 8, "n_groups": 2, "initializer_range": 0.05}
    model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**sizes)).to(DEVICE)
    ids = torch.randint(50, (4, 1100), device=DEVICE)

    def gradient(dtype):
        loss = model.to(dtype)(ids, labels=ids, use_cache=False).loss
        grads = torch.autograd.grad(loss, [*model.backbone.layers.parameters()])
        return torch.cat([x.flatten() for x in grads]).float()

    rounded, exact = gradient(torch.bfloat16), gradient(torch.float32)
    with (
        mock.patch.object(modeling_mamba2, "mamba2_chunk_scan", mamba_chunk_scan_combined),
        mock.patch.object(launchers, "_scan", side_effect=AssertionError("not in Gluon")),
        mock.patch.object(hopper, "backward", wraps=hopper.backward) as spy,
    ):
        assert (gradient(torch.bfloat16) - exact).norm() <= 2 * (rounded - exact).norm()
    assert spy.called
