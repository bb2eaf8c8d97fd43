"""A user's own layers, on the stream's public functions."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moda_backends.moda.pytorch import chunked
from moda_dispatch import depth_attention, moda_attention, moda_attention_varlen, moda_weights
from moda_dispatch.nn import (
    SAVED_OPERATORS,
    DepthStream,
    HeadNorm,
    KVCache,
    MoDAttention,
    Rotation,
    record_depth_share,
)
from tests import models, reference
from tests.harness import DEVICE, OWN_BACKENDS
from tests.models import assert_same, gradients, loss_of, streamed
from tests.stream.test_stream import CALLS


class Layer(nn.Module):
    """Attends in one of three ways. With `v_dim`, values have a size of their own, as in MLA."""

    def __init__(self, way="append", v_dim=8, backend="torch"):
        super().__init__()
        self.way, self.sizes, self.backend = way, (4 * 8, 2 * 8, 2 * v_dim), backend
        self.qkv, self.out = nn.Linear(32, sum(self.sizes)), nn.Linear(4 * v_dim, 32)

    def project(self, x):
        parts = zip(self.qkv(x).split(self.sizes, -1), (4, 2, 2), strict=True)
        return [part.unflatten(-1, (heads, -1)) for part, heads in parts]

    def forward(self, x, stream):
        q, k, v = self.project(x)
        if self.way == "own kernel":
            partial = moda_attention(q, k, v, return_lse=True, backend="torch")
            out, stream = DepthStream.attend_depth(stream, q, partial=partial, backend=self.backend)
        else:
            options = {"append": self.way == "append", "backend": self.backend}
            out, stream = DepthStream.attend(stream, q, k, v, **options)
        stream = stream if self.way == "append" else DepthStream.append(stream, k, v)
        return x + self.out(out.flatten(2)), stream


def layers(count=4, **options):
    torch.manual_seed(0)
    stack = nn.ModuleList(Layer(**options) for _ in range(count)).to(DEVICE)
    return stack, models.tokens(2, 3, like=stack)


def concatenated(stack, x, weights=None):
    slots = []
    for layer in stack:
        q, k, v = layer.project(x)
        depth = [torch.stack(each, 2) for each in zip(*slots, strict=True)]
        if weights is not None:
            weights.append(moda_weights(q, k, *depth[:1])[1].transpose(1, 2))
        x = x + layer.out(reference.moda(q, k, v, *depth)[0].flatten(2))
        slots.append((k, v))
    return x


def check(stack, x, call=models.directly):
    expected = gradients(stack, x, lambda: loss_of(concatenated(stack, x)))
    assert_same(gradients(stack, x, lambda: loss_of(streamed(stack, x, call))), expected, 1e-4)


@pytest.mark.parametrize("mode", CALLS)
@pytest.mark.parametrize("v_dim", [8, 4])
@pytest.mark.parametrize("way", ["append", "own kernel"])
def test_gradients(way, v_dim, mode):
    check(*layers(3, way=way, v_dim=v_dim), CALLS[mode]())


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("v_dim", [8, 4, 20])
@pytest.mark.parametrize("way", ["append", "apart", "own kernel"])
def test_on_our_kernels(way, v_dim, deterministic):
    check(*layers(6, way=way, v_dim=v_dim, backend="triton"))


def saved_bytes(stack, x):
    storages = {}

    def pack(saved):
        storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        out = streamed(stack, x)
    weights = {weight.untyped_storage().data_ptr() for weight in stack.parameters()}
    return sum(size for address, size in storages.items() if address not in weights), out


class AsOurs(MoDAttention):
    """`MoDAttention`, as a user would write it."""

    append = True

    def forward(self, x, stream):
        q, k, v = (f(x).unflatten(-1, (-1, 8)) for f in (self.q_proj, self.k_proj, self.v_proj))
        options = {"backend": self.backend, "append": self.append}
        if self.rope_theta is not None:
            rotation = Rotation.at(torch.arange(x.shape[1], device=x.device), 8, self.rope_theta)
            options.update(q_norm=self.q_norm, k_norm=self.k_norm, rotation=rotation)
        out, stream = DepthStream.attend(stream, q, k, v, **options)
        stream = stream if self.append else DepthStream.append(stream, k, v)
        return self.o_proj(out.flatten(2)), stream


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("options", [{"rope_theta": None}, {"qk_norm": True}], ids=str)
def test_appending_saves_no_more_than_our_layer(options, backend, monkeypatch):
    def run(kind):
        torch.manual_seed(0)
        stack = nn.ModuleList(kind(32, 4, 2, backend=backend, **options) for _ in range(3))
        return saved_bytes(stack.to(DEVICE), models.tokens(2, 3, like=stack))

    (ours, expected), (theirs, out) = run(MoDAttention), run(AsOurs)
    assert theirs == ours and torch.equal(out, expected)
    monkeypatch.setattr(AsOurs, "append", False)
    assert run(AsOurs)[0] > ours


def test_another_kernels_result_needs_no_copy_of_the_slots():
    stack, x = layers(way="own kernel")
    with mock.patch.object(chunked, "_Problem", wraps=chunked._Problem) as problem:
        streamed(stack, x)
    depths = [call.args[0].depth_k for call in problem.call_args_list]
    assert len({x.untyped_storage().data_ptr() for x in depths if x is not None}) == 1


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_depth_alone_and_its_options(backend, packed):
    q, keys, values = (torch.randn(1, 3, *x, device=DEVICE) for x in ((4, 8), (5, 2, 8), (5, 2, 6)))
    q, keys, values = (x[0] if packed else x for x in (q, keys, values))
    options = {"scale": 0.3, "softcap": 2.0, "depth_bias": torch.randn(4, device=DEVICE)}
    stream = DepthStream.from_slots(keys, values, 6)
    out, _ = DepthStream.attend_depth(stream, q, backend=backend, **options)
    torch.testing.assert_close(out, depth_attention(q, keys, values, **options))


def test_depth_with_no_slots_yet():
    q, stream = torch.randn(1, 3, 4, 8), DepthStream.empty(2)
    partial = torch.randn(1, 3, 4, 6), torch.randn(1, 4, 3)
    assert DepthStream.attend_depth(stream, q, partial=partial)[0] is partial[0]
    assert torch.equal(DepthStream.attend_depth(stream, q)[0], 0 * q)
    with pytest.raises(ValueError, match="partial's lse must be"):
        DepthStream.attend_depth(stream, q, partial=(partial[0], partial[1].mT))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("bits", [None, 8])
def test_with_earlier_keys_the_slot_is_the_newest(bits, trains):
    k, cache = torch.randn(1, 5, 2, 8, requires_grad=trains), KVCache()
    cache.extend(k[:, :3].detach(), -k[:, :3].detach())
    keys, values = (k, -k) if trains else cache.extend(k[:, 3:], -k[:, 3:])
    empty = DepthStream.empty(1, slot_bits=bits)
    out, stream = DepthStream.attend(empty, k[:, 3:], keys, values, append=True)
    expected = DepthStream.read(DepthStream.append(empty, k[:, 3:], -k[:, 3:]))
    torch.testing.assert_close(DepthStream.read(stream), expected)
    torch.testing.assert_close(out, moda_attention(k[:, 3:], k, -k))
    if trains:
        (grad,) = torch.autograd.grad(DepthStream.read(stream)[0].sum(), k)
        assert grad[0, :, 0, 0].tolist() == [0, 0, 0, 1, 1]


def test_packed_sequences_append_too():
    (q, k), offsets = torch.randn(2, 7, 2, 8), torch.tensor([0, 3, 7])
    _, stream = DepthStream.attend(DepthStream.empty(2), q, k, k, cu_seqlens=offsets, append=True)
    out, _ = DepthStream.attend(stream, q, k, k, cu_seqlens=offsets)
    slots = k[:, None], k[:, None]
    torch.testing.assert_close(out, moda_attention_varlen(q, k, k, *slots, cu_seqlens_q=offsets))


X = torch.zeros(2, 5, 2, 8)


@pytest.mark.parametrize(
    ("q", "options"),
    [
        (X[:, :2], {"kv_end": torch.tensor([3, 4])}),
        (X, {"first_token": 0}),
        (X, {"kv_end": torch.tensor([5, 5]), "block_table": torch.tensor([[1], [0]])}),
        (X.repeat(1, 2, 1, 1), {}),
    ],
    ids=["a static cache", "a run of tokens", "pages", "fewer keys"],
)
def test_keys_that_are_not_the_queries_own_cannot_be_appended(q, options):
    with pytest.raises(ValueError, match=r"call DepthStream\.append with the new keys"):
        DepthStream.attend(DepthStream.empty(1), q, X, X, append=True, **options)


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("scale", [None, -0.5])
def test_norms_and_a_rotation_come_first(scale, backend):
    q, k, v = torch.randn(3, 1, 3, 2, 8, device=DEVICE)
    norm, rotation = HeadNorm(8, 1e-6).to(DEVICE), Rotation.at(torch.arange(3).to(DEVICE), 8, 1e4)
    turned = [models._rotated(norm(x), 1e4) for x in (q, k)]
    options = {"k_norm": norm, "rotation": rotation, "backend": backend}
    out, stream = DepthStream.attend(
        DepthStream.empty(3), q, k, v, append=True, q_norm=norm, scale=scale, **options
    )
    stream = DepthStream.append(stream, k, v, **options)
    stream = DepthStream.append(stream, torch.stack([k, v], 2), None, **options)
    expected = [torch.stack([x] * 3, 2) for x in (turned[1], v)]
    torch.testing.assert_close(list(DepthStream.read(stream)), expected)
    torch.testing.assert_close(out, moda_attention(*turned, v, scale=scale))


@pytest.mark.parametrize("compile_", [False, True])
@pytest.mark.parametrize("way", ["append", "apart", "own kernel"])
@pytest.mark.parametrize(("saved", "runs"), [(SAVED_OPERATORS, 1), ((), 2)], ids=["saved", "not"])
def test_selective_checkpoints_run_no_attention_twice(saved, runs, way, compile_):
    stack, x = layers(3, way=way)
    contexts = functools.partial(create_selective_checkpoint_contexts, list(saved))

    def call(layer, *args):
        return checkpoint(layer, *args, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compile_ else call
    check(stack, x, call)
    with mock.patch.object(chunked, "empty_results", wraps=chunked.empty_results) as forward:
        loss = streamed(stack, x, call).sum()
        in_the_forward = forward.call_count
        loss.backward()
    assert forward.call_count == runs * in_the_forward > 0


@pytest.mark.parametrize("mode", ["eager", "compiled", "non-reentrant"])
@pytest.mark.parametrize("way", ["append", "apart", "own kernel"])
def test_a_recording_sees_each_slots_share(way, mode):
    (stack, x), (other, _), expected = layers(way=way), layers(1), []
    call = CALLS[mode]()
    concatenated(stack, x, expected)
    streamed(stack, x, call)
    with record_depth_share(stack, per_slot=True) as by_slot:
        streamed(stack, x, call).sum().backward()
        streamed(other, x)
    with record_depth_share(stack[2]) as shares:
        streamed(stack, x, call)
    torch.testing.assert_close(by_slot, expected)
    torch.testing.assert_close(shares, [expected[2].sum(-1)])


def test_a_dtensor_is_told_what_to_do():
    class DTensor(torch.Tensor):
        device_mesh = None

    sharded, stream = X.as_subclass(DTensor), DepthStream.append(DepthStream.empty(2), X, X)
    for use in (
        lambda: DepthStream.attend(stream, sharded, X, X, append=True),
        lambda: DepthStream.attend_depth(stream, sharded),
        lambda: DepthStream.append(stream, X, sharded),
        lambda: moda_attention(X, sharded, X),
    ):
        with pytest.raises(TypeError, match=r"is a DTensor.*to_local\(\)"):
            use()
