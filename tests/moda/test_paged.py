"""`block_table`, against the reference on the same keys laid end to end."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from moda_backends.moda.pytorch import chunked
from moda_dispatch import moda_attention, moda_attention_varlen
from moda_dispatch.moda import REGISTRY
from moda_dispatch.nn import DepthStream
from tests.harness import (
    DEVICE,
    OWN_BACKENDS,
    VENDORS,
    Case,
    Expected,
    cast,
    check_each_run,
    needs_gpu,
    objections,
    run,
    validated,
)

STALE = (-1, 2**31 - 1, 0, -(2**31))  # Page 0 is never in use.


def frozen(case):
    return {name: x.detach() if torch.is_tensor(x) else x for name, x in case.arguments().items()}


def paged(args, size, seed=0, dtype=torch.int32):
    """The same call, on shuffled pages of vLLM's layout. Whatever is not in use is NaN or stale."""
    args = dict(args)
    both = torch.cat([args["k"], args["v"]], -1)
    if "cu_seqlens_q" in args:
        rows = [both[a:b] for a, b in itertools.pairwise(args.pop("cu_seqlens_k").tolist())]
    else:
        rows = [x[:end] for x, end in zip(both, args["kv_end"].tolist(), strict=True)]
    width = max(-(-both.shape[-3] // size), 1)
    free = torch.randperm(len(rows) * width, generator=torch.Generator().manual_seed(seed)) + 1
    pool = both.new_full((len(free) + 1, both.shape[-2], size, both.shape[-1]), math.nan)
    table = torch.tensor(STALE, dtype=dtype).repeat(len(rows), width + 1)
    for row, keys in enumerate(rows):
        for entry, start in enumerate(range(0, len(keys), size)):
            table[row, entry] = page = free[row * width + entry]
            pool.transpose(1, 2)[page, : len(keys) - start] = keys[start : start + size]
    args["k"], args["v"] = pool.transpose(1, 2).split([args[x].shape[-1] for x in "kv"], -1)
    lengths = torch.tensor([len(x) for x in rows], dtype=dtype, device=DEVICE)
    return args | {"block_table": table.to(DEVICE)[:, :width], "kv_end": lengths}


DECODE = Case(batch=3, tq=1, tk=80, kv_end=(80, 17, 0), lse=True)
MIXED = Case(tq=12, tk=150, cu_q=(0, 1, 7, 7, 8, 11), cu_k=(0, 70, 76, 90, 91, 150), lse=True)
CASES = {
    "decode": DECODE,
    "split keys": Case(batch=1, tq=1, tk=640, kv_end=(601,), kv_heads=1, lse=True),
    "chunked prefill": Case(tk=80, kv_end=(80, 40), v_dim=32, bias=True),
    "every option": Case(
        tk=80, kv_end=(79, 45), kv_start=(20, 0), window=40, softcap=3.0, sinks=True, shown=0.7
    ),
    "both ways, float32": Case(tk=80, kv_end=(80, 5), causal=False, dtype=torch.float32),
    "no depth": Case(tk=80, kv_end=(66, 80), slots=None),
    "packed, mixed": MIXED,
    "packed, decode": Case(tq=4, tk=150, cu_q=(0, 1, 2, 3), cu_k=(0, 16, 17, 150), window=20),
    "packed, split keys": Case(tq=2, tk=700, cu_q=(0, 1, 2), cu_k=(0, 600, 700), kv_heads=1),
    "packed, no sequences": Case(tq=2, tk=4, cu_q=(0,), lse=True),
}


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_pages_of_16(name, backend):
    args = frozen(CASES[name])
    on_pages = paged(args, 16)
    check_each_run(Expected(args), run(backend, on_pages), lambda: run(backend, on_pages))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("size", [1, 3, 100, 256])
def test_any_page_size(size, backend):
    args = frozen(MIXED)
    on_pages = paged(args, size, dtype=torch.int64)
    on_pages["block_table"] = on_pages["block_table"].T.contiguous().T
    Expected(args).check(run(backend, on_pages))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_pages_behind_the_window_may_be_gone(backend):
    args = frozen(Case(batch=1, tq=2, tk=64, kv_end=(60,), window=27))
    on_pages = paged(args, 16)
    on_pages["block_table"][0, :2] = -1
    Expected(args).check(run(backend, on_pages))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("entry", [-1, 2**31 - 1, 2**32 + 1])
@pytest.mark.parametrize("name", ["decode", "packed, mixed", "packed, split keys"])
def test_a_bad_entry_that_nobody_checked_gives_nan_to_its_sequence_alone(name, entry, backend):
    call = validated(paged(frozen(CASES[name]), 16, dtype=torch.int64))
    good = REGISTRY.backends[backend].run(call)[0].flatten(0, 1)
    call.block_table[0, 1] = entry
    out = REGISTRY.backends[backend].run(call)[0].flatten(0, 1)
    assert out[0].isnan().all() and torch.equal(out[1:], good[1:])


def on_the_cpu(case, **changes):
    args = paged(frozen(case), 16) | changes
    return {name: x.cpu() if torch.is_tensor(x) else x for name, x in args.items()}


def table(value):
    return torch.tensor([[1, 2, 3, 4, 5], [6, value, 0, 0, 0], [-1] * 5])


@pytest.mark.parametrize(
    ("case", "changes", "error", "message"),
    [
        (DECODE, {"block_table": table(16)}, ValueError, r"table\[1, 1\] .* k's 16 pages, got 16"),
        (DECODE, {"block_table": table(-1)}, ValueError, r"block_table\[1, 1\] .* got -1"),
        (DECODE, {"block_table": table(1).float()}, TypeError, "block_table must be int32"),
        (DECODE, {"block_table": table(1)[:2]}, ValueError, r"\[B, pages\] = \[3, 5\]"),
        (DECODE, {"kv_end": None}, ValueError, "block_table needs kv_end"),
        (DECODE, {"kv_end": torch.tensor([81, 1, 0])}, ValueError, r"kv_end\[0\] .* 0 to 80"),
        (DECODE, {"depth_bias": torch.ones(4, requires_grad=True)}, ValueError, "no backward"),
        (MIXED, {"kv_end": torch.tensor([1])}, ValueError, r"kv_end must be \[N\] = \[5\]"),
        (MIXED, {"cu_seqlens_k": torch.arange(6)}, ValueError, "replaces cu_seqlens_k"),
        (MIXED, {"max_seqlen_k": 69}, ValueError, "max_seqlen_k must cover"),
        (MIXED, {"k": torch.ones(9, 2, 64)}, ValueError, r"\[all_pages, page_size, Hkv, D\]"),
    ],
)
def test_bad_input(case, changes, error, message):
    with pytest.raises(error, match=message):
        (moda_attention_varlen if case.cu_q else moda_attention)(**on_the_cpu(case, **changes))


def test_packed_lengths_need_a_table():
    with pytest.raises(ValueError, match="kv_end only with a block_table"):
        moda_attention_varlen(**frozen(MIXED), kv_end=torch.ones(5, dtype=torch.int32))


@pytest.mark.parametrize("backend", VENDORS)
def test_the_vendors_object(backend):
    assert "does not support block_table" in objections(backend, paged(frozen(MIXED), 256))


def test_compiled():
    attend = torch.compile(moda_attention_varlen, fullgraph=True, backend="aot_eager", dynamic=True)
    args = cast(on_the_cpu(MIXED), torch.float32)
    torch.testing.assert_close(attend(**args), moda_attention_varlen(**args))
    args["block_table"][0, 0] = -1
    with pytest.raises(ValueError, match=r"block_table\[0, 0\]"):
        attend(**args)


@needs_gpu
@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_a_cuda_graph_follows_new_tables_and_lengths(backend):
    static = paged(frozen(MIXED), 16) | {"backend": backend}
    moda_attention_varlen(**static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = moda_attention_varlen(**static)
    args = frozen(
        Case(**vars(MIXED) | {"cu_q": (0, 3, 4, 5, 9, 12), "cu_k": (0, 3, 9, 99, 120, 140)})
    )
    for name, x in paged(args, 16, seed=1).items():
        if torch.is_tensor(x):
            static[name].copy_(x)
    graph.replay()
    Expected(args).check({"out": out, "lse": lse})


@pytest.mark.parametrize("on_pages", [True, False])
def test_the_torch_backend_pays_for_keys_and_not_for_room(on_pages):
    args = frozen(Case(batch=32, tq=1, tk=20, kv_end=(20,) * 32, shown=0.7))
    roomy, room = paged(args, 16) if on_pages else dict(args), 2048 * 16
    roomy["key_mask"] = F.pad(args["key_mask"], (0, room - 20))
    if on_pages:
        roomy["block_table"] = F.pad(roomy["block_table"], (0, 2046), value=-1)
    else:
        roomy |= {x: args[x][:1].new_empty(1, room, 2, 64).expand(32, -1, -1, -1) for x in "kv"}
        for name in "kv":
            roomy[name][0, :20] = args[name][0]
            args[name] = args[name][:1].expand(32, -1, -1, -1)
    with mock.patch.object(chunked, "_Problem", wraps=chunked._Problem) as problem:
        Expected(args).check(run("torch", roomy))
    assert problem.call_args.args[0].k.shape[1] <= 32


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_a_gradient_for_the_stream_alone_is_refused(backend):
    args = paged(frozen(DECODE), 16)
    stream = DepthStream.from_slots(args["depth_k"].requires_grad_(), args["depth_v"], 3)
    given = {name: args[name] for name in ("q", "k", "v", "block_table", "kv_end")}
    with pytest.raises(ValueError, match="block_table has no backward"):
        DepthStream.attend(stream, **given, backend=backend)


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_so_is_one_that_a_traced_call_did_not_expect(backend):
    call = validated(paged(frozen(DECODE), 16))
    out, _ = REGISTRY.backends[backend].run(call._replace(q=call.q.requires_grad_()))
    with pytest.raises(ValueError, match="block_table has no backward"):
        out.sum().backward()
