"""Small models for the tests, and a reference that passes depth on by concatenation."""

import torch
import torch.nn.functional as F
from torch import nn

from moda_dispatch.nn import DepthStream, MoDABlock
from tests import reference

DIM, HEADS, KV_HEADS = 32, 4, 2


def blocks(layers=4, dtype=torch.float64, device="cpu", **options):
    torch.manual_seed(0)
    options = {"dim": DIM, "heads": HEADS, "kv_heads": KV_HEADS, "ffn": 24} | options
    slot = options.pop("ffn_slot", True)
    writers = options.pop("slot_layers", range(layers))
    stack = nn.ModuleList(
        MoDABlock(ffn_slot=slot and i < layers - 1, **{"slot": i in writers} | options)
        for i in range(layers)
    )
    for weight in stack.parameters():
        if weight.ndim == 1:
            weight.detach().add_(0.3 * torch.randn_like(weight))
    return stack.to(device, dtype)


def tokens(*shape, like):
    weight = next(like.parameters())
    values = torch.randn(*shape, DIM, generator=torch.Generator().manual_seed(1))
    return values.to(weight.device, weight.dtype).requires_grad_()


def directly(block, *args, **options):
    return block(*args, **options)


def streamed(stack, x, call=directly, **options):
    stream = DepthStream.empty(2 * len(stack))
    for block in stack:
        x, stream = call(block, x, stream, **options)
    return x


def _normed(x, norm):
    if isinstance(norm, nn.Identity):
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight


def _rotated(x, theta):
    if theta is None:
        return x
    half = x.shape[-1] // 2
    steps = torch.arange(half, dtype=x.dtype, device=x.device) / half
    angles = torch.arange(x.shape[1], device=x.device)[:, None, None] / theta**steps
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(angles * 0 + 1, angles)
    return torch.cat([turned.real, turned.imag], -1)


def concatenated(stack, x):
    """The paper's wiring, spelt out with the blocks' weights."""
    slots = []
    for block in stack:
        layer = block.attention
        theta = layer.rope_theta
        depth_theta = theta if layer.rotate_depth else None
        inner = x if block.post_norm else _normed(x, block.attention_norm)
        q, k, v = (
            project(inner).unflatten(-1, (-1, layer.head_dim))
            for project in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        q, k = _normed(q, layer.q_norm), _normed(k, layer.k_norm)
        depth = [torch.stack(each, 2) for each in zip(*slots, strict=True)]
        options = {"causal": layer.causal, "window": layer.window, "depth_bias": layer.depth_bias}
        options["depth_gate"] = getattr(layer, "depth_gate", None)
        out, _ = reference.moda(_rotated(q, theta), _rotated(k, theta), v, *depth, **options)
        slots += [(_rotated(k, depth_theta), v)] * layer.slot
        x = x + layer.o_proj(out.flatten(2))
        x = _normed(x, block.attention_norm) if block.post_norm else x

        inner = x if block.post_norm else _normed(x, block.ffn_norm)
        if block.slot_proj is not None:
            k, v = block.slot_proj(inner).unflatten(-1, (-1, layer.head_dim)).chunk(2, 2)
            slots.append((_rotated(_normed(k, block.slot_k_norm), depth_theta), v))
        x = x + block.ffn.down_proj(F.silu(block.ffn.gate_proj(inner)) * block.ffn.up_proj(inner))
        x = _normed(x, block.ffn_norm) if block.post_norm else x
    return x


def loss_of(out):
    return out.float().sin().sum() if out.itemsize < 8 else out.sin().sum()


def gradients(stack, x, loss):
    """Every gradient of `loss()`, by name. An unused weight's is zero."""
    tensors = {"x": x, **dict(stack.named_parameters())}
    for tensor in tensors.values():
        tensor.grad = None
    loss().backward()
    wanted = {name: each for name, each in tensors.items() if each.requires_grad}
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in wanted.items()}


def assert_same(got, expected, tolerance=1e-5):
    """The default allows for rotation angles, which are float32."""
    if torch.is_tensor(got):
        got, expected = {"result": got}, {"result": expected}
    assert got.keys() == expected.keys()
    for name, exact in expected.items():
        error = (got[name].double() - exact).norm()
        assert error <= tolerance * exact.norm(), f"{name}: {error / exact.norm():.3g}"
