"""The backend for NVIDIA GPUs, with PyTorch in place of vLLM's two compiled kernels."""

import ast
from importlib.metadata import distribution
from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from moda_vllm import flash
from moda_vllm import model as served
from tests.serving.engines import MODELS, check, engine, generate, saved


def real_arguments():
    source = distribution("vllm").locate_file("vllm/vllm_flash_attn/flash_attn_interface.py")
    functions = {getattr(x, "name", None): x for x in ast.parse(source.read_text()).body}
    return {x.arg for x in functions["flash_attn_varlen_func"].args.args}


def flash_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, **options):
    assert options["causal"] and options["return_softmax_lse"]
    if "q_descale" in options:  # [sequences, Hkv], the same in every row
        q = (
            q.float().unflatten(1, (k.shape[2], -1)) * options["q_descale"][0, :, None, None]
        ).flatten(1, 2)
        k, v = (x.float() * options[f"{n}_descale"][0, :, None] for n, x in (("k", k), ("v", v)))
    lse, group = torch.zeros(q.shape[1], len(q)), q.shape[1] // k.shape[2]
    rows = zip(cu_seqlens_q[:-1], cu_seqlens_q[1:], seqused_k, block_table, strict=True)
    for start, end, length, pages in rows:
        assert end - start <= options["max_seqlen_q"] and length <= options["max_seqlen_k"]
        keys, values = (x[pages].flatten(0, 1)[:length].repeat_interleave(group, 1) for x in (k, v))
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        left = options["window_size"][0]
        hidden = (age < 0) | (age > (length if left < 0 else left))
        scores = torch.einsum("qhd,khd->hqk", q[start:end], keys) * options["softmax_scale"]
        if cap := options["softcap"]:
            scores = cap * (scores / cap).tanh()
        scores = scores.masked_fill(hidden, -torch.inf)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        lse[:, start:end] = scores.logsumexp(-1)
    return out, lse


def test_flash_attention_2_gets_no_row_without_keys():
    """It would write such a row's lse over a real one's."""
    impl = mock.Mock(vllm_flash_attn_version=2, sliding_window=(-1, -1), kv_cache_dtype="auto")
    step = mock.Mock(max_query_len=1, seq_lens=torch.tensor([7, 1, 0]))
    q, cache = torch.zeros(3, 4, 16), torch.zeros(2, 2, 16, 32)
    with mock.patch.object(fa_utils, "flash_attn_varlen_func", create=True) as kernel:
        flash.Impl._sequence(impl, None, q, cache, step, q.clone())
    assert kernel.call_args.kwargs["seqused_k"].tolist() == [7, 1, 1]


@pytest.mark.parametrize("name", ["biases", "gemma2", "gpt_oss"])
def test_depth_goes_on_from_flash_attention(name, tmp_path, monkeypatch):
    given = set()

    def stand_in(**arguments):
        given.update(arguments)
        return flash_attention(**arguments)

    monkeypatch.setattr(served, "choose_backend", lambda *_: flash.Backend)
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", stand_in, raising=False)
    model = saved(tmp_path, **MODELS[name])
    with engine(tmp_path) as llm:
        check(model, generate(llm, tokens=3))
    assert given and given <= real_arguments()


def test_an_fp8_cache_rounds_the_sequence_part_alone():
    torch.manual_seed(0)
    q, keys = torch.randn(3, 4, 16), torch.randn(1, 2, 16, 32)
    scales = {"_q_scale": torch.tensor([0.5, 0.01]), "_k_scale": torch.tensor(0.1)}
    layer = mock.Mock(num_kv_heads=2, **scales, _v_scale=torch.tensor(0.1))
    step = mock.Mock(
        num_actual_tokens=3, max_query_len=3, max_seq_len=9, seq_lens=torch.tensor([9])
    )
    step.query_start_loc, step.block_table = torch.tensor([0, 3]), torch.zeros(1, 1, dtype=int)
    impl, outs = object.__new__(flash.Impl), []
    vars(impl).update(scale=0.25, sliding_window=(-1, -1), logits_soft_cap=0, own_sinks=None)
    impl.vllm_flash_attn_version = 3
    caches = {"auto": keys, "fp8": (keys / 0.1).to(flash.FP8).view(torch.uint8)}
    for impl.kv_cache_dtype, cache in caches.items():
        with mock.patch.object(fa_utils, "flash_attn_varlen_func", flash_attention, create=True):
            outs.append(
                impl.forward(layer, q, q[:, :2], q[:, 2:], cache, step, torch.empty_like(q))
            )
        assert torch.equal(layer.depth.in_one_launch.call_args.args[0], q)
    assert (
        0 < (outs[1] - outs[0]).norm() < 2**-4 * outs[0].norm()
    )  # fp8 has three bits of mantissa.
