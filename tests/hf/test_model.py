"""The transformers model, on tiny random weights."""

import math
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    DynamicCache,
    LlamaConfig,
    LlamaForCausalLM,
)

from moda_dispatch.hf import MoDAConfig, MoDAForCausalLM, MoDAModel, from_llama
from moda_dispatch.nn import record_depth_share
from tests.harness import DEVICE
from tests.hf.families import needs_transformers
from tests.models import assert_same
from tests.test_isolation import default

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "eos_token_id": None}
EVERYTHING = {"qk_norm": True, "ffn_slot": True, "rotate_depth": False, "depth_bias": 0.5}
IDS = torch.randint(1, 50, (2, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def build(**options):
    torch.manual_seed(0)
    return MoDAForCausalLM(MoDAConfig(**SIZES | EVERYTHING | options)).to(DEVICE).eval()


def llama(**options):
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES | options)).to(DEVICE).eval()


def mask(*rows):
    return torch.tensor([[int(x) for x in row] for row in rows], device=DEVICE)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=str)
def test_generating_from_a_left_padded_batch(options):
    model, padding = build(), mask("111111111", "000011111")
    options = options | {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(IDS, attention_mask=padding, max_new_tokens=4, **options)
    for row, start in enumerate((0, 4)):
        alone = model(result.sequences[row, None, start:-1]).logits[0, -4:]
        assert_same(torch.stack(result.logits, 1)[row], alone)


def test_beam_search_reorders_the_cache():
    model, options = build(), {"max_new_tokens": 5, "num_beams": 3}
    assert torch.equal(*(model.generate(IDS, use_cache=x, **options) for x in (True, False)))


def test_padding_on_either_side():
    model = build()
    logits = model(IDS, mask("111110000", "001111110")).logits
    assert_same(logits[0, :5], model(IDS[:1, :5]).logits[0])
    assert_same(logits[1, 2:8], model(IDS[1:, 2:8]).logits[0])


def test_sequences_packed_by_their_positions():
    model = build()
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=DEVICE)
    apart = torch.cat([model(piece).logits for piece in IDS.split([4, 5], 1)], 1)
    assert_same(model(IDS, position_ids=positions).logits, apart)
    padded = model(IDS, mask("111111111", "011111110"), positions).logits
    assert_same(padded[0], apart[0])
    assert_same(padded[1, 1:4], build()(IDS[1:, 1:4], position_ids=positions[:, 1:4]).logits[0])
    with pytest.raises(ValueError, match="a cache cannot hold"):
        model(IDS, position_ids=positions, use_cache=True)


def test_positions_that_skip_are_one_sequence():
    original, positions = llama(), 2 * torch.arange(9, device=DEVICE)[None]
    logits = (each(IDS, position_ids=positions).logits for each in (from_llama(original), original))
    assert_same(*logits, 1e-3)


def test_a_checkpoint_from_outside_meets_no_cache():
    grads = []
    for wrap in (lambda layer: layer, checkpoint_wrapper):
        model = build().train()
        model.model.layers[1] = wrap(model.model.layers[1])
        model(IDS, labels=IDS).loss.backward()
        grads.append(model.model.embed_tokens.weight.grad)
    assert_same(*grads)


def test_a_llama_checkpoint_is_not_loaded_as_ours(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="convert it with from_llama"):
        MoDAForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    grads, calls = [], []
    for enabled in (False, True):
        model = build(post_norm=True).train()
        model.model.layers[1].attention.register_forward_pre_hook(lambda *_: calls.append(1))
        if enabled:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(IDS, labels=IDS).loss.backward()
        grads.append({name: x.grad for name, x in model.named_parameters()})
    assert len(calls) == 3
    assert_same(*grads)


@pytest.mark.parametrize("tied", [True, False])
def test_saving_and_loading_through_the_auto_classes(tied, tmp_path):
    model = build(tie_word_embeddings=tied, post_norm=True)
    for weight in model.parameters():
        weight.detach().mul_(1.1)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert type(loaded) is MoDAForCausalLM
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert_same(loaded(IDS).logits, model(IDS).logits, 1e-6)
    assert type(AutoConfig.from_pretrained(tmp_path)) is MoDAConfig
    assert type(AutoModel.from_pretrained(tmp_path)) is MoDAModel


def test_eight_bit_slots_are_used_and_saved(tmp_path):
    exact, rounded = build()(IDS).logits, (model := build(slot_bits=8))(IDS).logits
    assert 1e-4 < (rounded - exact).abs().max() < 0.1
    model.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)(IDS).logits, rounded)


def test_weights_missing_from_a_checkpoint_are_initialised(tmp_path):
    build(qk_norm=False, depth_bias=None).save_pretrained(tmp_path)
    layer = MoDAForCausalLM.from_pretrained(tmp_path, qk_norm=True, depth_bias=-2.0).model.layers[1]
    assert (layer.attention.depth_bias == -2).all() and (layer.slot_k_norm.weight == 1).all()


LONG = {"rope_type": "longrope", "short_factor": [1.1] * 4, "long_factor": [3.3] * 4}
STRETCHED = {"factor": 3.3, "original_max_position_embeddings": 64}
ROPES = {
    "default": {},
    "linear": {"factor": 3.3},
    "dynamic": {"factor": 3.3},
    "yarn": STRETCHED,
    "longrope": STRETCHED | LONG,
    "llama3": STRETCHED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
FAR = 496 * torch.arange(9, device=DEVICE)[None]


def rope(kind):
    parameters = {"rope_type": kind, "rope_theta": 500.0} | ROPES[kind]
    return {"rope_parameters": parameters, "max_position_embeddings": 211}


@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize("converted", [False, True])
def test_a_cast_model_equals_its_reloaded_weights(kind, converted, tmp_path):
    model = from_llama(llama(**rope(kind)), input_ids=IDS) if converted else build(**rope(kind))
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    for positions in (FAR, FAR // 80):
        assert torch.equal(*(each(IDS, position_ids=positions).logits for each in (model, loaded)))
    assert model.to("meta", torch.float16).model.rotary_emb.inv_freq.is_meta


@pytest.mark.parametrize("kind", ROPES)
def test_rope_under_another_default_dtype(kind):
    model, expected = build(**rope(kind)), build(**rope(kind))(IDS, position_ids=FAR).logits
    with default(torch.bfloat16):
        assert torch.equal(model(IDS, position_ids=FAR).logits, expected)


def test_from_llama_leaves_no_trace_of_its_input_in_dynamic_rope():
    original = llama(**rope("dynamic"))
    model = from_llama(original, input_ids=IDS.repeat(1, 40))
    assert_same(*(each(IDS, position_ids=FAR // 16).logits for each in (model, original)), 1e-3)


@needs_transformers("5.27", "the frequencies may not be stored by a copy")
def test_threads_with_different_lengths_get_their_own_frequencies():
    model = build(**rope("longrope"))
    expected, others = model(IDS, position_ids=FAR).logits, []

    class Interruption(torch.overrides.TorchFunctionMode):
        """Gives another thread its chance between storing the frequencies and reading them."""

        def __torch_function__(self, func, _, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.Tensor.copy_ and not others:
                others.append(pool.submit(model, IDS))
                wait(others, timeout=0.5)
            return result

    with ThreadPoolExecutor(1) as pool, Interruption():
        got = model(IDS, position_ids=FAR).logits
    assert torch.equal(got, expected)
    assert torch.equal(others[0].result().logits, model(IDS).logits)


@pytest.mark.parametrize("how", ["masked", "unmasked", "packed", "embeddings", "compiled"])
def test_padding_of_zeros_gets_finite_gradients(how):
    """float64 can hold the gradients that float32 cannot, and zeros times them are zero."""
    real, grads = mask("000111111", "111111100"), []
    ids = IDS * real
    for dtype in (torch.float32, torch.float64):
        model = build(num_hidden_layers=12, post_norm=True, initializer_range=0.02)
        run = model.to(dtype).train()
        given = {"input_ids": ids, "labels": ids.masked_fill(real == 0, -100)}
        if how not in ("unmasked", "compiled"):
            given["attention_mask"] = real
        if how == "packed":
            given["position_ids"] = mask("012012012")
        if how == "embeddings":
            given["inputs_embeds"] = model.model.embed_tokens(given.pop("input_ids"))
        if how == "compiled" and dtype is torch.float32:
            run = torch.compile(model, backend="eager", fullgraph=True)
        with pytest.MonkeyPatch.context() as patch:
            if dtype is torch.float64:
                for module in ("hf.model", "nn.block"):
                    name = f"moda_dispatch.{module}.detach_zero_rows"
                    patch.setattr(name, lambda x, _: x, raising=False)
            run(**given).loss.backward()
        grads.append(torch.cat([x.grad.flatten() for x in model.parameters()]))
    assert_same(*grads)


@pytest.mark.parametrize("packed", [False, True])
def test_every_hidden_state_has_its_gradient(packed):
    model, positions = build(), mask("012301234" if packed else "012345678")
    out = model(IDS, position_ids=positions, labels=IDS, output_hidden_states=True)
    grads = torch.autograd.grad(out.loss, out.hidden_states)
    assert all(grad.any() for grad in grads)
    x = out.hidden_states[0].detach().requires_grad_()
    model(inputs_embeds=x, position_ids=positions, labels=IDS).loss.backward()
    assert_same(grads[0], x.grad)


def test_numpy_scalars(tmp_path):
    model = build(ffn_slot=np.True_, qk_norm=np.True_, depth_bias=np.float32(0.5))
    assert_same(model(IDS, logits_to_keep=np.int64(2)).logits, build()(IDS).logits[:, -2:])
    for each in (model, from_llama(llama(), ffn_slot=np.True_, input_ids=IDS)):
        each.save_pretrained(tmp_path)
        assert AutoConfig.from_pretrained(tmp_path).ffn_slot is True


def test_outputs():
    model = build()
    states = model(IDS, output_hidden_states=True).hidden_states
    assert [x.shape for x in states] == [(2, 9, 32)] * 4
    logits, _ = model(inputs_embeds=states[0], return_dict=False, logits_to_keep=2)
    assert_same(logits, model.lm_head(states[-1][:, -2:]))


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 16},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}},
    ],
    ids=lambda x: next(iter(x)),
)
def test_from_llama_starts_as_the_original(options):
    original = llama(**options)
    model = from_llama(original, ffn_slot=True)
    before, after = (each(IDS, labels=IDS) for each in (original, model))
    assert abs(math.exp(after.loss.item() - before.loss.item()) - 1) < 1e-3
    assert_same(after.logits, before.logits, 1e-3)
    after.loss.backward()
    assert all(layer.attention.depth_gate.grad.all() for layer in model.model.layers[1:])
    assert all(x.grad is None for x in original.parameters())


def test_from_llama_bounds_each_heads_share_on_any_input():
    model = from_llama(llama(initializer_range=0.5), depth_share=0.01)
    with record_depth_share(model) as shares:
        model(IDS)
    assert 0.009 < torch.stack(shares).max() <= 0.01


def test_attention_dropout_in_training_alone():
    model, expected = build(attention_dropout=0.5), build()(IDS).logits
    assert torch.equal(model(IDS).logits, expected)
    assert not torch.allclose(model.train()(IDS).logits, expected, atol=1e-2)


@pytest.mark.parametrize("tied", [True, False])
def test_from_llama_ties_weights_as_the_model_does_and_not_as_its_config_says(tied):
    original = llama(tie_word_embeddings=tied)
    original.config.tie_word_embeddings = not tied
    model = from_llama(original)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_same(model(IDS).logits, original(IDS).logits, 1e-3)


def test_from_llama_ignores_our_options_in_the_llamas_config():
    original = llama(post_norm=True, qk_norm=True)
    assert_same(from_llama(original)(IDS).logits, original(IDS).logits, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.config, "hidden_act", "tanh"),
        lambda model: model.model.layers[1].mlp.register_forward_hook(lambda *args: -args[2]),
    ],
    ids=["config", "hook"],
)
def test_from_llama_refuses_a_model_that_its_copy_would_not_match(change, dtype):
    original = llama().to(dtype)
    from_llama(original)
    change(original)
    with pytest.raises(ValueError, match="must be a plain Llama that matches its config"):
        from_llama(original)


@pytest.mark.parametrize(
    "name",
    [
        *("backend", "causal", "context_parallel", "cu_seqlens", "kv_end", "kv_start"),
        *("first_key", "key_mask", "rotation", "sliding_window", "window"),
    ],
)
def test_options_that_the_model_would_ignore_are_refused(name):
    for use in (lambda: build()(IDS, **{name: 4}), lambda: build(**{name: 4})(IDS)):
        with pytest.raises(ValueError, match=f"takes no {name}: "):
            use()


def test_a_cache_that_drops_tokens_is_refused():
    model, cache = build(), DynamicCache(config=LlamaConfig(**SIZES, sliding_window=4))
    model(IDS, cache=cache)
    with pytest.raises(ValueError, match="must keep every token"):
        model(IDS[:, :1], cache=cache)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: build()(IDS, is_causal=False), ValueError, "is_causal=False"),
        (lambda: build()(IDS, is_causal=np.False_), ValueError, "is_causal=False"),
        (lambda: from_llama(llama(is_causal=False)), ValueError, "is_causal=False"),
        (lambda: build()(IDS, cu_seq_lens_q=IDS[0]), ValueError, "need position_ids"),
        (lambda: from_llama(llama(), input_ids=IDS[0]), ValueError, r"must be \[B, T\]"),
        (lambda: from_llama(llama(), input_ids=IDS[:, :0]), ValueError, "must hold a token"),
        (lambda: build()(IDS[0]), ValueError, r"input_ids must be \[B, T\]"),
        (lambda: build()(inputs_embeds=IDS), ValueError, "inputs_embeds must be"),
        (lambda: build()(IDS, output_hidden_states="all"), TypeError, "False or indices"),
        (lambda: build(output_attentions=True)(IDS), ValueError, "output_attentions"),
        (lambda: build(ffn_slot=0), TypeError, "ffn_slot must be True or False"),
        (lambda: build(depth_bias=False), TypeError, "depth_bias must be a number"),
        (lambda: MoDAForCausalLM(LlamaConfig(**SIZES)), TypeError, "must be a MoDAConfig"),
        (lambda: build()(), ValueError, "exactly one of"),
        (lambda: build()(IDS, output_attentions=True), ValueError, "record_depth_share"),
        (lambda: build(attention_dropout=2.0), ValueError, "dropout must be from 0 to 1"),
        (lambda: from_llama(build()), TypeError, "must be a LlamaForCausalLM"),
        (lambda: from_llama(llama(), depth_share=0), ValueError, "depth_share must be"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message):
        use()
