"""Masks and packing, for our own model and for one from `add_depth`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.masking_utils import create_causal_mask

from moda_dispatch import Backend, BackendUnavailable, moda, moda_attention, register_backend
from moda_dispatch.hf import MoDAConfig, MoDAForCausalLM, from_llama
from moda_dispatch.hf.attention import describe_mask
from moda_dispatch.hf.inputs import CACHE
from tests.harness import DEVICE, needs_gpu
from tests.hf.families import IDS, SIZES, biases, concatenated, converted, gates, rows, stock
from tests.models import assert_same

GAPS, POSITIONS = rows("001101111", "111111100"), rows("012301234", "012345601")
NUMBERED = rows("111122222", "111111100")
USUAL = {
    "nothing": {},
    "padding": {"attention_mask": rows("001111111", "111111100")},
    "gaps": {"attention_mask": GAPS},
    "numbered": {"attention_mask": NUMBERED},
    "packing": {"position_ids": POSITIONS},
    "both": {"attention_mask": rows("111111111", "111111110"), "position_ids": POSITIONS},
}


def ours():
    """The same function as `converted("llama")`."""
    model = from_llama(stock("llama"), input_ids=IDS)
    for kind in (biases, gates):
        for x, value in zip(*(kind(x).values() for x in (model, converted("llama"))), strict=True):
            x.detach().copy_(value)
    return model


both_kinds = pytest.mark.parametrize(
    "build", [ours, lambda: converted("llama")], ids=["ours", "added"]
)


@both_kinds
def test_any_mask(build):
    model, reference = build(), concatenated("llama")

    @settings(max_examples=30)
    @given(st.lists(st.lists(st.booleans(), min_size=9, max_size=9), min_size=2, max_size=2))
    def check(values):
        mask = torch.tensor(values, device=DEVICE)
        assert_same(model(IDS, mask.long()).logits, reference(IDS, mask).logits)

    check()


@both_kinds
@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str
)
def test_generating_from_a_batch_padded_on_the_right(build, options):
    common = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    common |= {"attention_mask": rows("111110000", "011011111"), "pad_token_id": 0}
    got = build().generate(IDS, disable_compile=True, **common, **options)
    reference, mask = concatenated("llama"), common["attention_mask"]
    expected = reference.generate(IDS, use_cache=False, **common)
    assert mask[0, -1] == 0
    assert_same(torch.stack(got.logits), torch.stack(expected.logits))


@both_kinds
def test_packed_sequences_with_padding_between_them(build):
    model = build()
    logits = model(IDS[:1], rows("111001111"), rows("012000101")).logits
    for piece in (slice(3), slice(5, 7), slice(7, 9)):
        assert_same(logits[:, piece], model(IDS[:1, piece]).logits)


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize("training", [True, False])
def test_no_graph_breaks(build, name, training):
    torch.compiler.reset()
    model = build().train(training)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same(compiled(IDS, **USUAL[name]).logits, model(IDS, **USUAL[name]).logits)


@both_kinds
@pytest.mark.parametrize("name", USUAL)
def test_no_value_is_read(build, name):
    """Tensors on the meta device have none."""
    model = build().train().to("meta")
    model.config.pad_token_id = model.model.embed_tokens.padding_idx = 0
    arguments = {key: x.to("meta") for key, x in USUAL[name].items()}
    assert model(IDS.to("meta"), **arguments).logits.shape == (2, 9, 50)


@needs_gpu
@both_kinds
@pytest.mark.parametrize("name", USUAL)
def test_nothing_waits_for_the_gpu(build, name):
    model = build().train()
    expected = model(IDS, labels=IDS, **USUAL[name]).loss
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := model(IDS, labels=IDS, **USUAL[name]).loss).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(loss, expected)


@both_kinds
def test_nobody_goes_on_from_packed_sequences(build):
    model = build()
    with pytest.raises(ValueError, match="a cache cannot hold"):
        model(IDS, position_ids=POSITIONS, use_cache=True)
    with pytest.raises(ValueError, match="a cache cannot hold"):
        model(IDS[:, :1], **{CACHE: model(IDS, position_ids=POSITIONS)[CACHE]})
    cache = model(IDS[:, :8], position_ids=rows("01234567"))[CACHE]
    assert_same(model(IDS[:, 8:], **{CACHE: cache}).logits, model(IDS).logits[:, 8:])


@both_kinds
@pytest.mark.parametrize("name", USUAL)
@pytest.mark.usefixtures("private_registry")
def test_a_named_backend_that_knows_only_offsets_and_key_ranges(build, name, monkeypatch):
    model = build()
    expected = model(IDS, **USUAL[name]).logits
    register_backend(moda_attention, Backend("old", moda.TORCH.run, lambda _: (), ["depth_gate"]))
    monkeypatch.setenv("MODA_BACKEND", "old")
    if name == "gaps":
        with pytest.raises(BackendUnavailable, match="does not support key_mask"):
            model(IDS, **USUAL[name])
    else:
        real = USUAL[name].get("attention_mask", IDS) != 0
        assert_same(model(IDS, **USUAL[name]).logits[real], expected[real])


@both_kinds
def test_a_4d_mask_is_refused(build):
    with pytest.raises(ValueError, match="4D masks"):
        build()(IDS, torch.ones(2, 1, 9, 9))


@both_kinds
@pytest.mark.parametrize("mask", [NUMBERED, NUMBERED * -0.5], ids=["numbered", "fractions"])
def test_whatever_is_not_0_in_a_mask_is_a_real_token_as_in_llama(build, mask):
    assert_same(build()(IDS, mask).logits, concatenated("llama")(IDS, mask).logits)


@both_kinds
def test_a_numbered_mask_packs_with_position_ids(build):
    model = build()
    logits = model(IDS, NUMBERED, POSITIONS).logits
    assert_same(logits[:1, 4:], model(IDS[:1, 4:]).logits)


def test_a_family_that_does_sums_with_its_mask_gets_the_same_numbers():
    assert_same(*(x("lfm2")(IDS, NUMBERED).logits for x in (converted, concatenated)))


def test_a_window_is_checked_on_the_host_and_gaps_raise():
    seen = []

    def window(sample, head, query, key):
        seen.append(query.device.type)
        return (key <= query) & (key > query - 4)

    describe_mask(2, 9, 9, mask_function=window, local_size=4, device=DEVICE)
    assert seen == ["cpu"]
    model = converted("llama")
    with pytest.raises(ValueError, match="a pattern besides"):
        create_causal_mask(
            model.config, model.model.embed_tokens(IDS), None, None, block_sequence_ids=IDS % 2
        )


def test_a_mask_of_another_length():
    with pytest.raises(ValueError, match=r"attention_mask must be .*\[2, 9\]"):
        MoDAForCausalLM(MoDAConfig(**SIZES)).to(DEVICE)(IDS, GAPS[:, 1:])
    with pytest.raises(ValueError, match="key_mask must be"):
        converted("llama")(IDS, GAPS[:, 1:], use_cache=False)


@both_kinds
def test_offsets_count_beside_a_mask_or_a_cache(build):
    model, offsets = build(), torch.tensor([0, 4, 9], device=DEVICE)
    given = {"position_ids": rows("012345678"), "cu_seq_lens_q": offsets}
    assert_same(model(IDS[:1], IDS[:1] > 0, **given).logits[:, 4:], model(IDS[:1, 4:]).logits)
    with pytest.raises(ValueError, match="a cache cannot hold"):
        model(IDS[:1], use_cache=True, **given)


def test_positions_without_a_batch_axis():
    model = ours()
    assert_same(
        model(IDS, position_ids=POSITIONS[0]).logits, model(IDS, position_ids=POSITIONS[:1]).logits
    )
