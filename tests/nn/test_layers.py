"""MoDAttention, MoDABlock and KVCache."""

import copy
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moda_dispatch import moda_weights
from moda_dispatch.nn import (
    DepthStream,
    KVCache,
    MoDABlock,
    MoDAttention,
    Rotation,
    record_depth_share,
)
from tests import models
from tests.harness import DEVICE, HALF
from tests.models import assert_same, concatenated, gradients, loss_of, streamed

OPTIONS = [
    {},
    {"post_norm": True, "qk_norm": True},
    {"rotate_depth": False, "bias": True, "depth_bias": -1.0},
    {"causal": False, "rope_theta": None, "kv_heads": 1},
    {"ffn_slot": False, "window": 3, "head_dim": 6, "kv_heads": 4},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_blocks_match_the_papers_wiring(options):
    stack = models.blocks(**options)
    x = models.tokens(2, 9, like=stack)
    assert_same(streamed(stack, x), concatenated(stack, x))
    runs = [lambda run=run: loss_of(run(stack, x)) for run in (streamed, concatenated)]
    assert_same(*(gradients(stack, x, run) for run in runs))


def test_no_stream_is_no_depth():
    stack = models.blocks(2)
    x = models.tokens(2, 5, like=stack)
    out, stream = stack[1](*stack[0](x))
    assert stream is None
    assert_same(out, concatenated(stack[1:], concatenated(stack[:1], x)))


@pytest.mark.parametrize("rotate_depth", [True, False])
def test_only_rotated_depth_keys_ignore_a_shift(rotate_depth):
    stack = models.blocks(rotate_depth=rotate_depth)
    x = models.tokens(1, 9, like=stack)
    here, there = (
        streamed(stack, x, rotation=Rotation.at(torch.arange(9) + n, 8, 1e4)) for n in (0, 99)
    )
    assert ((here - there).norm() < 1e-5 * here.norm()) == rotate_depth


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_packed_sequences_equal_separate_ones(options):
    stack, offsets = models.blocks(**options), [0, 4, 4, 11]
    x = models.tokens(11, like=stack)

    def separately():
        pieces = [x[None, begin:end] for begin, end in itertools.pairwise(offsets) if begin < end]
        return sum(loss_of(concatenated(stack, piece)) for piece in pieces)

    got = gradients(stack, x, lambda: loss_of(streamed(stack, x, cu_seqlens=torch.tensor(offsets))))
    assert_same(got, gradients(stack, x, separately))


def generate(stack, x, pieces, caches, **options):
    outs = []
    for piece in x.split(pieces, 1):
        stream = DepthStream.empty(2 * len(stack))
        for block, cache in zip(stack, caches, strict=True):
            piece, stream = block(piece, stream, cache=cache, **options)
        outs.append(piece)
    return torch.cat(outs, 1)


@pytest.mark.parametrize("options", [x for x in OPTIONS if "causal" not in x], ids=str)
@pytest.mark.parametrize("reserve", [0, 64])
@torch.inference_mode()
def test_generation_equals_the_full_forward_pass(options, reserve):
    stack = models.blocks(dtype=torch.float32, device=DEVICE, **options)
    x, caches = models.tokens(2, 12, like=stack), [KVCache(reserve) for _ in stack]
    assert_same(generate(stack, x, [4, 1, 1, 5, 1], caches), concatenated(stack, x))
    assert caches[0].length == 12


@torch.no_grad()
def test_left_padding():
    stack = models.blocks(rotate_depth=False)
    x, caches = models.tokens(2, 9, like=stack), [KVCache() for _ in stack]
    out = generate(stack, x, [6, 1, 2], caches, kv_start=torch.tensor([0, 4]))
    assert_same(out[:1], concatenated(stack, x[:1]))
    assert_same(out[1:, 4:], concatenated(stack, x[1:, 4:]))


def test_right_padding_without_a_causal_mask():
    stack = models.blocks(causal=False)
    x = models.tokens(2, 9, like=stack)
    out = streamed(stack, x, kv_end=torch.tensor([9, 4]))
    assert_same(out[1:, :4], concatenated(stack, x[1:, :4]))


def test_autocast_keeps_slots_narrow():
    stack = models.blocks(dtype=torch.float32, device=DEVICE, qk_norm=True, depth_bias=0.0)
    x = models.tokens(2, 9, like=stack)
    with torch.autocast(DEVICE, HALF):
        assert stack[0](x, DepthStream.empty(2))[1].dtype == HALF
        out = streamed(stack, x)
    assert_same(out, concatenated(stack, x), 2 * torch.finfo(HALF).eps)


@pytest.mark.parametrize("packed", [False, True])
def test_depth_share(packed):
    torch.manual_seed(0)
    layer = MoDAttention(32, 4, 2, rope_theta=None, depth_bias=0.5)
    x, y = torch.randn(2, 1, 6, 32)
    options = {"cu_seqlens": torch.tensor([0, 6])} if packed else {}
    with record_depth_share(layer) as shares:
        stream = layer(x[0] if packed else x, DepthStream.empty(2), **options)[1]
        layer(y[0] if packed else y, stream, **options)
    layer(x)
    q, k = (project(y).unflatten(-1, (-1, 8)) for project in (layer.q_proj, layer.k_proj))
    _, weights = moda_weights(q, k, DepthStream.read(stream)[0], depth_bias=layer.depth_bias)
    assert len(shares) == 2 and not shares[0].any()
    torch.testing.assert_close(shares[1].view(1, 6, 4), weights.sum(-1).mT)


def test_state_dict_names_and_shapes():
    """Users' checkpoints depend on these."""
    block = MoDABlock(48, 4, 2, ffn_slot=True, qk_norm=True, depth_bias=0.0)
    assert {name: tuple(x.shape) for name, x in block.state_dict().items()} == {
        "attention.depth_bias": (4,),
        "attention.q_proj.weight": (48, 48),
        "attention.k_proj.weight": (24, 48),
        "attention.v_proj.weight": (24, 48),
        "attention.o_proj.weight": (48, 48),
        "attention.q_norm.weight": (12,),
        "attention.k_norm.weight": (12,),
        "attention_norm.weight": (48,),
        "ffn.gate_proj.weight": (128, 48),
        "ffn.up_proj.weight": (128, 48),
        "ffn.down_proj.weight": (48, 128),
        "ffn_norm.weight": (48,),
        "slot_proj.weight": (48, 48),
        "slot_k_norm.weight": (12,),
    }


X = torch.zeros(2, 3, 32)


def test_the_last_block_only_reads():
    stack = models.blocks(3)
    x, last = models.tokens(2, 5, like=stack), MoDABlock(32, 4, 2, ffn=24, last=True).double()
    last.load_state_dict(stack[2].state_dict())
    out, stream = last(*stack[1](*stack[0](x, DepthStream.empty(4))))
    assert_same(out, concatenated(stack, x))
    assert DepthStream.read(stream)[0].shape[2] == 4 and last(x)[1] is None
    with pytest.raises(ValueError, match="last block's ffn_slot"):
        MoDABlock(32, 4, ffn_slot=True, last=True)


def rotation(tokens, head_dim):
    return Rotation.at(torch.arange(tokens), head_dim, 1e4)


@pytest.mark.parametrize(
    "options",
    [
        *({name: True} for name in ("depth_bias", "rope_theta", "eps", "window")),
        *({name: "no"} for name in ("causal", "qk_norm", "rotate_depth", "bias")),
        *({name: "no"} for name in ("ffn_slot", "last", "post_norm")),
        {"depth_bias": False},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_type(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} must be"):
        MoDABlock(32, 4, **options)


@pytest.mark.parametrize("name", ["rotation", "cache", "context_parallel"])
@pytest.mark.parametrize("kind", [MoDABlock, MoDAttention])
def test_an_argument_of_the_wrong_type(name, kind):
    with pytest.raises(TypeError, match=f"{name} must be a .* or None, got bool"):
        kind(32, 4)(X, **{name: True})


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: MoDABlock(32, 4, 3), "multiple of kv_heads, got 4 and 3"),
        (lambda: MoDABlock(30, 4), "dim must be a multiple of heads"),
        (lambda: MoDABlock(28, 4), "even head_dim"),
        (lambda: MoDABlock(32, 4, ffn=0), "ffn must be at least 1"),
        (lambda: MoDABlock(16, 4)(X), r"x must be \[B, T, dim\] = \[2, 3, 16\]"),
        (lambda: MoDABlock(32, 4)(X, cu_seqlens=torch.tensor([0, 3])), r"\[total, dim\]"),
        (lambda: MoDABlock(32, 4)(X[0], cu_seqlens=torch.tensor([0, 4])), "cu_seqlens must end"),
        (lambda: MoDABlock(32, 4, causal=False)(X, cache=KVCache()), "needs a causal layer"),
        (lambda: MoDABlock(32, 4)(X, kv_end=torch.tensor([1, 2])), "kv_end needs causal=False"),
        (lambda: MoDABlock(32, 4)(X, rotation=rotation(1, 8)), "rotation must"),
        (lambda: MoDABlock(32, 4)(X, rotation=rotation(3, 2)), "rotation must"),
        (lambda: MoDABlock(32, 4, rope_theta=None)(X, rotation=rotation(3, 8)), "no rotation"),
        (lambda: rotation(3, 7), "even head_dim"),
        (lambda: Rotation.at(X, 8, 1e4), r"positions must be \[B, T\]"),
        (lambda: Rotation.at(X[0], 8, 0), "theta must be positive"),
        (lambda: MoDABlock(32, 4, rope_theta=-1), "rope_theta must be positive"),
        (lambda: MoDABlock(32, 4, eps=-1e-6), "eps must be positive"),
        (lambda: MoDABlock(32, 4, window=0), "window must be at least 1"),
        (lambda: MoDABlock(32, 4, depth_bias=float("nan")), "depth_bias must be finite"),
        (lambda: MoDABlock(32, 4, 2)(*MoDABlock(32, 4)(X, DepthStream.empty(2))), "same kv_heads"),
        (lambda: KVCache().extend(X[None], X[None, :1]), "v must be"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_a_refused_call_leaves_the_cache_as_it_was():
    block, cache = MoDABlock(32, 4, ffn_slot=True), KVCache()
    with pytest.raises(RuntimeError, match="no_grad"):
        block(X, cache=cache)
    with torch.no_grad():
        block(X, cache=cache)
        with pytest.raises(ValueError, match=r"this KVCache holds .*\(2, 4, 8"):
            block(X[:1], cache=cache)
        with pytest.raises(ValueError, match="give each layer its own"):
            MoDABlock(32, 4)(X, cache=cache)
    assert cache.length == 3


@torch.no_grad()
def test_one_cache_cannot_serve_two_places():
    first, second, cache = MoDAttention(32, 4), MoDAttention(32, 4), KVCache()
    _, stream = first(X, DepthStream.empty(2), cache=cache)
    with pytest.raises(ValueError, match="a new stream for each step, and give each layer its own"):
        first(X, stream, cache=cache)
    with pytest.raises(ValueError, match="give each layer its own"):
        torch.compile(second, backend="eager")(X, cache=cache)


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.permutations([torch.tensor([0, 2]), None]))
)
@torch.no_grad()
def test_a_cache_needs_its_padding_at_every_step_or_none(first, second):
    layer, cache = MoDAttention(32, 4), KVCache()
    layer(X, cache=cache, kv_start=first)
    with pytest.raises(ValueError, match="kv_start: pass the same one at every step"):
        layer(X, cache=cache, kv_start=second)
    assert cache.length == 3


def test_a_cache_from_inference_mode_goes_on_outside_it():
    stack = models.blocks(2)
    x, caches = models.tokens(1, 6, like=stack), [KVCache(16) for _ in stack]
    with torch.inference_mode():
        generate(stack, x[:, :4], [4], caches)
    with torch.no_grad():
        assert_same(generate(stack, x[:, 4:], [1, 1], caches), concatenated(stack, x)[:, 4:])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@torch.no_grad()
def test_copies_of_a_cache_go_their_own_ways(duplicate):
    stack = models.blocks(2)
    x, caches = models.tokens(1, 6, like=stack), [KVCache(16) for _ in stack]
    generate(stack, x[:, :4], [4], caches)
    others = [duplicate(cache) for cache in caches]
    generate(stack, x[:, 4:5], [1], caches)
    generate(stack, -x[:, 4:5], [1], others)
    assert_same(generate(stack, x[:, 5:], [1], caches), concatenated(stack, x)[:, 5:])


def test_a_checkpoint_cannot_recompute_into_a_cache():
    layer, cache = MoDAttention(32, 4).requires_grad_(False), KVCache()
    layer.q_proj.requires_grad_()
    out, _ = checkpoint(layer, X, cache=cache, use_reentrant=False)
    with pytest.raises(RuntimeError, match="would fill twice"):
        out.sum().backward()


def test_meta_tensors():
    stack = models.blocks(device="meta", qk_norm=True)
    assert streamed(stack, models.tokens(2, 5, like=stack)).shape == (2, 5, 32)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_of_zeros_leaves_the_gradients_of_the_real_tokens(side):
    """On the right, padding stays zero only in a sample that has nothing else."""
    stack = models.blocks(12, torch.float32, DEVICE, post_norm=True, causal=side == "left")
    real = torch.tensor([[1] * 6, [0, 0, 0, 1, 1, 1] if side == "left" else [0] * 6], device=DEVICE)
    x = (models.tokens(2, 6, like=stack) * real[..., None]).detach().requires_grad_()
    bounds = {"kv_start": 6 - real.sum(1)} if side == "left" else {"kv_end": real.sum(1)}
    got = gradients(stack, x, lambda: loss_of(streamed(stack, x, **bounds)))
    expected = gradients(stack, x, lambda: loss_of(streamed(stack, x, **bounds)[real == 1]))
    assert_same(got, expected)


def test_real_rows_of_zeros_and_other_padding_keep_their_gradients():
    stack = models.blocks(1, device=DEVICE)
    x = models.tokens(2, 4, like=stack)
    x.detach()[0, 0] = 0
    options = {"kv_start": torch.tensor([0, 1], device=DEVICE)}
    assert gradients(stack, x, lambda: loss_of(streamed(stack, x, **options)))["x"][:, 0].all()


def test_blocks_with_a_key_mask_and_first_keys():
    stack = models.blocks()
    x, attention = models.tokens(1, 7, like=stack), stack[0].attention
    real = torch.tensor([[1, 0, 1, 1, 1, 0, 1]], device=x.device).bool()
    first_key = torch.tensor([[0, 0, 0, 3, 3, 3, 3]], device=x.device)
    positions = torch.tensor([0, 0, 1, 0, 1, 1, 2], device=x.device)
    rotation = Rotation.at(positions, attention.head_dim, attention.rope_theta)
    got = models.streamed(stack, x, key_mask=real, first_key=first_key, rotation=rotation)
    for tokens in ([0, 2], [3, 4, 6]):
        assert_same(got[:, tokens], models.streamed(stack, x[:, tokens]))
    with pytest.raises(ValueError, match="with first_key, pass a rotation"):
        models.streamed(stack, x, first_key=first_key)


@pytest.mark.parametrize("slot_bits", [None, 8])
@pytest.mark.parametrize("narrow", [False, True], ids=["float32", "autocast"])
def test_a_step_with_no_gradient_equals_one_through_autograd(slot_bits, narrow):
    stack = models.blocks(dtype=torch.float32, depth_bias=1.0).requires_grad_(False)
    x = models.tokens(2, 6, like=stack).detach()

    def generate(grad_enabled):
        caches = [KVCache() for _ in stack]
        with torch.set_grad_enabled(grad_enabled), torch.autocast("cpu", enabled=narrow):
            for out in (x[:, :5], x[:, 5:]):
                stream = DepthStream.empty(7, slot_bits=slot_bits)
                for block, cache in zip(stack, caches, strict=True):
                    out, stream = block(out, stream, cache=cache)
        return out, *DepthStream.read(stream)

    torch.testing.assert_close(generate(False), generate(True), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("compile_", [False, True])
@torch.no_grad()
def test_a_step_that_was_interrupted_cannot_be_repeated_until_the_caches_are_rewound(compile_):
    torch.compiler.reset()
    stack = models.blocks()
    x, caches = models.tokens(2, 6, like=stack), [KVCache() for _ in stack]
    run = [torch.compile(b, backend="aot_eager", fullgraph=True) if compile_ else b for b in stack]
    with torch._dynamo.config.patch(recompile_limit=64):
        generate(run, x[:, :5], [5], caches)
        generate(run[:2], x[:, 5:], [1], caches[:2])
        with pytest.raises(ValueError, match="the caches' lengths differ"):
            generate(run, x[:, 5:], [1], caches)
        for cache in caches:
            cache.length = 5
        assert_same(generate(run, x[:, 5:], [1], caches), concatenated(stack, x)[:, 5:])


@pytest.mark.parametrize("length", [20, 9, -3])
def test_a_cache_can_only_be_rewound(length):
    cache = KVCache(32)
    cache.extend(*torch.ones(2, 1, 8, 1, 4))
    with pytest.raises(ValueError, match=f"length .* got {length}"):
        cache.length = length
    assert cache.length == 8


HOOKS = {
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0]),
    "hook": lambda layer: layer.register_forward_hook(lambda _, __, out: out[0]),
    "hook of one": lambda layer: layer.register_forward_hook(lambda _, __, out: out[:1]),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("part", ["1", "1.attention"])
def test_a_hook_that_drops_the_stream_is_refused(hook, part):
    stack = models.blocks(3)
    HOOKS[hook](stack.get_submodule(part))
    with pytest.raises(TypeError, match="dropped the depth stream"):
        streamed(stack, models.tokens(2, 5, like=stack))


def test_with_no_stream_a_lone_result_still_cannot_pass_for_a_pair():
    block = MoDABlock(32, 4)
    HOOKS["hook"](block.attention)
    with pytest.raises(TypeError, match="dropped the depth stream"):
        block(X)
