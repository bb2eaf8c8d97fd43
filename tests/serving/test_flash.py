"""The backend for NVIDIA GPUs, with PyTorch in place of vLLM's two compiled kernels."""

import ast
from importlib.metadata import distribution
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from moda_vllm import attention, flash, paged
from tests.serving.engines import MODELS, check, engine, generate, saved


def real_arguments():
    source = distribution("vllm").locate_file("vllm/vllm_flash_attn/flash_attn_interface.py")
    functions = {getattr(x, "name", None): x for x in ast.parse(source.read_text()).body}
    return {x.arg for x in functions["flash_attn_varlen_func"].args.args}


def flash_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, **options):
    assert options["causal"] and options["return_softmax_lse"]
    lse, group = torch.zeros(q.shape[1], len(q)), q.shape[1] // k.shape[2]
    rows = zip(cu_seqlens_q[:-1], cu_seqlens_q[1:], seqused_k, block_table, strict=True)
    for start, end, length, pages in rows:
        assert end - start <= options["max_seqlen_q"] and length <= options["max_seqlen_k"]
        keys, values = (x[pages].flatten(0, 1)[:length].repeat_interleave(group, 1) for x in (k, v))
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        left = options["window_size"][0]
        hidden = (age < 0) | (age > (length if left < 0 else left))
        scores = torch.einsum("qhd,khd->hqk", q[start:end], keys) * options["softmax_scale"]
        scores = scores.masked_fill(hidden, -torch.inf)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        lse[:, start:end] = scores.logsumexp(-1)
    return out, lse


def test_flash_attention_2_gets_no_row_without_keys():
    """It would write such a row's lse over a real one's."""
    impl = SimpleNamespace(vllm_flash_attn_version=2, scale=1.0, sliding_window=(-1, -1))
    step = mock.Mock(num_actual_tokens=3, max_query_len=1, seq_lens=torch.tensor([7, 1, 0]))
    q, cache, layer = torch.zeros(3, 4, 16), torch.zeros(2, 2, 16, 32), mock.Mock(live_slots=0)
    with mock.patch.object(fa_utils, "flash_attn_varlen_func", create=True) as kernel:
        flash.Impl.forward(impl, layer, q, None, None, cache, step, q.clone())
    assert kernel.call_args.kwargs["seqused_k"].tolist() == [7, 1, 1]


@pytest.mark.parametrize("name", ["biases", "qwen3"])
def test_depth_goes_on_from_flash_attention(name, tmp_path, monkeypatch):
    given = set()

    def stand_in(**arguments):
        given.update(arguments)
        return flash_attention(**arguments)

    monkeypatch.setattr(attention, "choose_backend", lambda *_: flash.Backend)
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", stand_in, raising=False)
    monkeypatch.setattr(flash.Impl, "do_kv_cache_update", paged.Impl.do_kv_cache_update)
    model = saved(tmp_path, **MODELS[name])
    with engine(tmp_path) as llm:
        check(model, generate(llm, tokens=3))
    assert given and given <= real_arguments()
