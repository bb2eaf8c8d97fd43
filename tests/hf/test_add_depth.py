"""Models from `add_depth`, against plain concatenation."""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

from moda_backends.stream import handles
from moda_dispatch.hf import add_depth, from_llama
from moda_dispatch.hf.inputs import CACHE
from moda_dispatch.hf.layers import _WithDepth
from moda_dispatch.nn import record_depth_share
from tests.harness import DEVICE
from tests.hf.families import (
    DECODERS,
    IDS,
    OPTIONS,
    biases,
    concatenated,
    converted,
    gates,
    is_before,
    main_input,
    needs_transformers,
    rows,
    stock,
    trained,
    turned_up,
)
from tests.models import assert_same

every_family = pytest.mark.parametrize("family", OPTIONS)
PADDING, POSITIONS = rows("001101111", "111111100"), rows("012301234", "012345601")


@every_family
def test_it_starts_as_the_original(family):
    model, x = stock(family), main_input(family)
    before = stock(family, attn_implementation="eager")(x).logits
    assert add_depth(model) is model and not model.training
    assert isinstance(model, type(stock(family)))
    assert_same(model(x).logits, before, 2e-3)
    trained(model, x)
    assert (
        list(gates(model).values())[-1].grad.all() and list(biases(model).values())[-1].grad.all()
    )
    assert not any(bias.any() for bias in biases(model).values())


@every_family
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_gradients(family, reentrant):
    model, x = converted(family).train(), main_input(family)
    if reentrant and family == "gemma4_text":
        pytest.skip("the stock model loses the gradient of the keys that its layers share")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(trained(model, x), trained(concatenated(family), x))


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "vit"])
def test_gradients_on_our_kernels(family, monkeypatch):
    monkeypatch.setenv("MODA_BACKEND", "triton")
    given = (main_input(family), *[PADDING] * (family != "vit"))
    assert_same(trained(converted(family), *given), trained(concatenated(family), *given))


@pytest.mark.parametrize("family", [*DECODERS, "bert"])
def test_padding_anywhere(family):
    assert_same(
        *(trained(each(family), IDS, attention_mask=PADDING) for each in (converted, concatenated))
    )


@pytest.mark.parametrize("family", [x for x in DECODERS if x != "lfm2"])
@pytest.mark.parametrize("offsets", [None, [0, 4, 9]])
def test_packing(family, offsets):
    ids, positions = (IDS, POSITIONS) if offsets is None else (IDS[:1], POSITIONS[:1])
    more = {} if offsets is None else {"cu_seq_lens_q": torch.tensor(offsets, device=DEVICE)}
    got = trained(converted(family).train(), ids, position_ids=positions, **more)
    # Their own masks ignored packing, or counted chunks from the row's start.
    if family not in ("gpt_oss", "llama4_text") or not is_before("5.27"):
        assert_same(got, trained(concatenated(family), ids, position_ids=positions))
    assert_same(got["logits"][0, 4:], converted(family)(IDS[:1, 4:]).logits[0])


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(family, cache):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": rows("001101111", "111111111"), "pad_token_id": 0}
    model = converted(family)
    got = model.generate(IDS, cache_implementation=cache, disable_compile=True, **options)
    expected = concatenated(family).generate(IDS, use_cache=False, **options)
    assert_same(torch.stack(got.logits), torch.stack(expected.logits))


@every_family
def test_depth_shares(family):
    model, reference = converted(family), concatenated(family)
    given = {"attention_mask": rows("110111111", "111111100")} if family != "vit" else {}
    with record_depth_share(model) as shares:
        model(main_input(family), **given)
    reference(main_input(family), **given)
    expected = [module.share for module in reference.modules() if hasattr(module, "share")]
    assert_same(torch.stack(shares), torch.stack(expected))


@pytest.mark.slow
@every_family
def test_one_compiled_graph(family):
    """With experts in a Python loop, transformers' own layers would break it."""
    torch.compiler.reset()
    model = converted(family).train()
    model.set_experts_implementation(
        "batched_mm" if family in ("qwen3_moe", "gpt_oss") else "eager"
    )
    given = {} if family == "vit" else {"attention_mask": PADDING}
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    expected = trained(concatenated(family), main_input(family), **given)
    assert_same(trained(compiled, main_input(family), **given), expected)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["model", "layer.compile", "compile(layer)"])
def test_compiled_with_checkpoints_and_packing(how):
    torch.compiler.reset()
    model, options = converted("phi3").train(), {"backend": "aot_eager", "fullgraph": True}
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for index, layer in enumerate(model.model.layers):
        if how == "layer.compile":
            layer.compile(**options)
        if how == "compile(layer)":
            model.model.layers[index] = torch.compile(layer, **options)
    run = torch.compile(model, **options) if how == "model" else model
    expected = trained(concatenated("phi3"), IDS, position_ids=POSITIONS)
    assert_same(trained(run, IDS, position_ids=POSITIONS), expected)


def wrapped(part, kind):
    model = converted("qwen3").train()
    for index, layer in enumerate(model.model.layers):
        if part == "layer":
            model.model.layers[index] = checkpoint_wrapper(layer, kind)
        else:
            layer.self_attn = checkpoint_wrapper(layer.self_attn, kind)
    return model


@pytest.mark.parametrize("part", ["layer", "attention"])
def test_pytorchs_own_checkpoint_wrapper(part):
    expected = trained(concatenated("qwen3"), IDS)
    assert_same(trained(wrapped(part, CheckpointImpl.NO_REENTRANT), IDS), expected)
    with pytest.raises(RuntimeError, match="reentrant checkpoint"):
        trained(wrapped(part, CheckpointImpl.REENTRANT), IDS)


@pytest.mark.parametrize("part", ["layer", "attention"])
def test_a_forward_with_no_backward_frees_its_slots(part):
    model, buffers = wrapped(part, CheckpointImpl.NO_REENTRANT), []
    next(x for x in model.modules() if isinstance(x, _WithDepth)).register_forward_hook(
        lambda _, args, out: buffers.append(weakref.ref(handles.slots_of(out[1]).buffer))
    )
    model(IDS)
    gc.collect()
    assert [buffer() for buffer in buffers] == [None]


@pytest.mark.parametrize("reentrant", [True, False])
def test_two_forwards_before_a_backward(reentrant):
    grads = []
    for model in (converted("olmo2").train(), concatenated("olmo2")):
        if model.training:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        (model(IDS, labels=IDS).loss * model(IDS[:, :5], labels=IDS[:, :5]).loss).backward()
        grads.append({name: x.grad for name, x in model.named_parameters()})
    assert_same(*grads)


def test_early_exit_and_hidden_states():
    model, reference = converted("qwen3"), concatenated("qwen3")
    states = [each(IDS, output_hidden_states=True).hidden_states for each in (model, reference)]
    assert_same(*map(torch.stack, states))
    model.config.num_hidden_layers = reference.config.num_hidden_layers = 2
    assert_same(model(IDS).logits, reference(IDS).logits)


def test_pickling():
    model, file = converted("gpt_oss"), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("share", [1e-5, 0.01])
def test_no_input_puts_more_than_the_share_on_depth(dtype, share):
    model = add_depth(stock("llama").to(dtype), depth_share=share)
    for layer in model.model.layers:  # Some heads now prefer a slot to every key.
        layer.self_attn.q_proj.weight.detach().mul_(30)
    with record_depth_share(model) as shares:
        model(IDS)
    assert 0.99 * share < torch.stack(shares).max() <= share


def test_a_share_of_one_is_plain_moda():
    model, gated = add_depth(stock("qwen3"), depth_share=1), add_depth(stock("qwen3"))
    for gate in gates(gated).values():
        gate.detach().fill_(1)
    assert not gates(model)
    assert_same(model(IDS).logits, gated(IDS).logits)


@pytest.mark.parametrize("family", ["gemma3_text", "smollm3"])
@torch.no_grad()
def test_left_padding_with_no_positions_where_layers_rotate_differently(family):
    model, mask = converted(family), rows("000111111", "011111111")
    first = model(IDS[:, :8], mask[:, :8], use_cache=True)
    last = model(IDS[:, 8:], mask, **{CACHE: first[CACHE]})
    for row, start in enumerate((3, 1)):
        got = torch.cat([first.logits, last.logits], 1)[row, start:]
        assert_same(got, model(IDS[row, None, start:]).logits[0])


def test_absolute_positions_stay_the_stock_models():
    logits = (
        x(IDS, attention_mask=PADDING).logits for x in (add_depth(stock("gpt2")), stock("gpt2"))
    )
    assert_same(*(x[PADDING.bool()] for x in logits), 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_attention_dropout(family):
    name = "attn_pdrop" if family == "gpt2" else "attention_probs_dropout_prob"
    model = turned_up(add_depth(stock(family, **{name: 0.5}))).train()

    def step(seed):
        torch.manual_seed(seed)
        return trained(model, IDS, attention_mask=PADDING)

    expected = step(0)
    assert not torch.allclose(step(1)["logits"], expected["logits"], atol=1e-2)
    model.gradient_checkpointing_enable()
    assert_same(step(0), expected)
    assert torch.equal(model.eval()(IDS).logits, model(IDS).logits)


def test_a_classifier_with_no_pad_token():
    model = transformers.AutoModelForSequenceClassification.from_config(stock("llama").config)
    before = model.to(DEVICE).eval()(IDS[:1]).logits
    assert_same(add_depth(model)(IDS[:1]).logits, before, 1e-4)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "llama"])
@pytest.mark.parametrize("mask", [None, rows("111111111", "111111100")], ids=["", "padded"])
def test_a_stock_model_that_is_given_our_attentions_name(family, mask):
    """As TRL's reference model is."""
    got, expected = (stock(family, attn_implementation=x)(IDS, mask) for x in ("moda", "eager"))
    assert_same(got.logits, expected.logits)


def test_eight_bit_slots():
    exact, rounded = (
        add_depth(stock("qwen3"), input_ids=IDS, depth_share=0.5, slot_bits=bits)(IDS).logits
        for bits in (None, 8)
    )
    assert 1e-5 < (rounded - exact).abs().max() < 0.1


def test_converting_touches_nothing_else():
    dynamic = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 3.3}
    model = stock("llama", rope_parameters=dynamic, max_position_embeddings=16).train()
    model.lm_head.eval()
    twin = type(model)(model.config).to(DEVICE)
    twin.load_state_dict(model.state_dict())
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        add_depth(model, input_ids=IDS.repeat(1, 8))
    assert torch.equal(random_state, torch.get_rng_state())
    assert model.training and model.model.layers[0].training and not model.lm_head.training
    assert not any(bias.is_inference() for bias in biases(model).values())
    assert_same(model(IDS.repeat(1, 3)).logits, twin(IDS.repeat(1, 3)).logits, 2e-3)


def altered(change):
    def build():
        change(model := stock("llama"))
        return model

    return build


def negate_ours(module, args, out):
    return (-out[0], None) if module.config._attn_implementation == "moda" else None


def offload(model):
    pytest.importorskip("accelerate").cpu_offload(model, DEVICE)


def wrap(model):
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])


def without_kwargs(model):
    forward = (attention := model.model.layers[2].self_attn).forward
    attention.forward = lambda moda_turn=None, **x: forward(**x | {"attention_mask": None})


def not_causal():
    (model := converted("llama")).model.layers[1].self_attn.is_causal = False
    return model


def bart():
    config = transformers.BartConfig(d_model=16, encoder_layers=1, decoder_layers=1, vocab_size=50)
    return transformers.BartForConditionalGeneration(config).to(DEVICE).eval()


UNSERVED = {
    "second attention|stacks": bart,
    "must attend once": lambda: stock("diffllama"),
    "AttentionInterface": lambda: stock("mamba"),
    "has depth already": lambda: converted("llama"),
    "already wrapped": altered(wrap),
    "offloaded": altered(offload),
    "must pass their keyword arguments on": altered(without_kwargs),
    "with depth off": altered(
        lambda model: model.model.layers[1].self_attn.register_forward_hook(negate_ours)
    ),
}


@pytest.mark.parametrize("message", UNSERVED)
def test_a_model_that_cannot_be_served_is_left_as_it_was(message):
    model = UNSERVED[message]()

    def facts():
        modules = [(type(x), x.training, sorted(vars(x))) for x in model.modules()]
        hooks = [len(x._forward_pre_hooks) + len(x._forward_hooks) for x in model.modules()]
        config = id(model.config), model.config.to_dict(), model.config._attn_implementation
        return modules, hooks, config, list(model.state_dict()), model(IDS).logits.tolist()

    before = copy.deepcopy(facts())
    with pytest.raises(ValueError, match=message):
        add_depth(model)
    assert facts() == before


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: add_depth(torch.nn.Linear(2, 2)), TypeError, "must be a transformers"),
        (lambda: add_depth(stock("llama"), slot_bits=4), ValueError, "slot_bits must be 8"),
        (lambda: add_depth(stock("llama"), depth_share=1.5), ValueError, "depth_share must be"),
        (lambda: add_depth(stock("llama"), input_ids=IDS[0]), ValueError, r"must be \[B, T\]"),
        (lambda: add_depth(stock("llama"), input_ids=IDS.float()), TypeError, "int32 or int64"),
        (lambda: add_depth(from_llama(stock("llama"))), ValueError, "has depth already"),
        (lambda: from_llama(converted("llama")), ValueError, "has depth already"),
        (lambda: converted("lfm2")(IDS, position_ids=POSITIONS), ValueError, "convolutions"),
        (lambda: converted("llama")(IDS, output_attentions=True), ValueError, "depth_share"),
        (lambda: converted("llama").model.layers[0](IDS), ValueError, "got no depth stream"),
        (lambda: add_depth((outer := stock("llama")).model) or outer, ValueError, "is part of a"),
        (lambda: not_causal()(IDS), ValueError, "is not causal, but its mask is"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message):
        use()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_that_offload(reentrant, monkeypatch):
    if DEVICE == "cpu":  # transformers asks for pinned memory, which needs a GPU
        copies = torch.autograd.graph.saved_tensors_hooks
        monkeypatch.setattr(
            transformers.modeling_utils, "save_on_cpu", lambda **_: copies(torch.clone, lambda x: x)
        )
    model = converted("lfm2").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant}, offload=True)
    assert_same(trained(model, IDS), trained(concatenated("lfm2"), IDS))


def test_a_base_model_alone_whose_forward_is_called_directly():
    model = add_depth(stock("bert").bert, depth_share=1)
    assert torch.equal(model.forward(IDS)[0], copy.deepcopy(model)(IDS)[0])
    assert not torch.allclose(model(IDS)[0], stock("bert").bert(IDS)[0], atol=1e-2)


@pytest.mark.parametrize("offsets", [None, [0, 4, 9]])
def test_packing_that_is_not_causal(offsets):
    model, given = converted("bert").bert, {"position_ids": POSITIONS[:1], "cu_seq_lens_q": offsets}
    assert_same(model(IDS[:1], **given)[0][:, 4:], model(IDS[:1, 4:])[0])
    with pytest.raises(ValueError, match="only with no mask"):
        model(IDS[:1], IDS[:1] > 0, **given | {"cu_seq_lens_q": [0, 4, 9]})


DINOV2 = pytest.param("dinov2", marks=needs_transformers("5.27", "its layers may get no keywords"))


@pytest.mark.parametrize("family", [DINOV2, "dinov3_vit", "vit_mae", "siglip_vision_model"])
def test_other_vision_models(family):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, image_size=12, patch_size=4, **sizes)
    model = add_depth(transformers.AutoModel.from_config(config).to(DEVICE), depth_share=0.1)
    with record_depth_share(model) as shares:
        model(main_input("vit"))
    assert 0.001 < shares[1].mean() < 0.1
