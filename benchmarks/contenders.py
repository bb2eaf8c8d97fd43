"""Our backends and the peers behind one interface, and the check that precedes any timing."""

import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.shapes import Inputs
from benchmarks.timing import Step, graphed, median_ms, progress
from moda_backends.moda.call import Passes
from moda_backends.moda.engines.flash import ENGINE as FLASH
from moda_backends.moda.operator import MoDA
from moda_dispatch import checks, explain, moda_attention

# Rounding to bfloat16 alone gives about 3e-3.
TOLERANCE = 1e-2
RESULTS = ("out", "dq", "dk", "dv", "ddepth_k or dg", "ddepth_v")


class Contender(NamedTuple):
    attend: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    dout: Tensor
    to_our_layout: Callable[[list[Tensor]], list[Tensor]] = list

    def forward(self) -> Tensor:
        with torch.no_grad():
            return self.attend(*self.inputs)

    def train(self) -> list[Tensor]:
        out = self.attend(*self.inputs)
        return [out.detach(), *torch.autograd.grad(out, self.inputs, self.dout)]


@functools.cache
def peer(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        progress(f"peer {module} is left out: {error}")
        return None


def ours(backend: str, inputs: Sequence[Tensor], dout: Tensor, **options: Any) -> Contender:
    return Contender(functools.partial(moda_attention, backend=backend, **options), inputs, dout)


def usable_backends(inputs: Sequence[Tensor], **options: Any) -> Iterator[str]:
    for name, reasons in explain(moda_attention, *inputs, **options).objections.items():
        if reasons:
            progress(f"backend {name} is left out: {'; '.join(reasons)}")
        elif name != "torch":
            yield name


def without_flash(contender: Contender) -> Contender:
    def attend(*inputs: Tensor) -> Tensor:
        with mock.patch("moda_backends.moda.engines.flash_versions.find", lambda device: "hidden"):
            return contender.attend(*inputs)

    return contender._replace(attend=attend)


@functools.cache
def _run_in_turn() -> Callable[..., Any]:
    from moda_backends.moda import depth

    def backward(call: Any, upstream: Any, grads: Any) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = FLASH.backward(call, upstream)
        return depth.backward(call, upstream, grads, dq), dk, dv

    return MoDA("turn", Passes(lambda call: depth.forward(call, FLASH.forward(call)), backward))


def plain_split(inputs: Inputs, dout: Tensor, causal: bool) -> Contender:
    """flash-attn and then the depth kernel, with nothing overlapped."""

    def attend(*tensors: Any) -> Any:
        return _run_in_turn()(checks.dense_call(*tensors, causal=causal))[0]

    return Contender(attend, inputs, dout)


def legacy(module: ModuleType, inputs: Inputs, dout: Tensor, causal: bool) -> Contender:
    """A module with the legacy `parallel_moda`, on inputs that are already in its layout."""
    q, k, v, depth_k, depth_v = inputs
    group, slots = q.shape[2] // k.shape[2], depth_k.shape[2]

    def fold(rows: Tensor) -> Tensor:
        return rearrange(rows.detach(), "b t (h g) d -> b (t g) h d", g=group).contiguous()

    def attend(q: Tensor, k: Tensor, v: Tensor, cached_k: Tensor, cached_v: Tensor) -> Tensor:
        options = {"moda_group_num": group, "is_causal": causal, "warn_shape": False}
        out: Tensor = module.parallel_moda(q, k, v, cached_k=cached_k, cached_v=cached_v, **options)
        return out

    def unfold(results: list[Tensor]) -> list[Tensor]:
        rows = [rearrange(x, "b (t g) h d -> b t (h g) d", g=group) for x in results[:2]]
        return [*rows, *results[2:4], *(x.unflatten(1, (-1, slots)) for x in results[4:])]

    depth = [x.detach().flatten(1, 2).requires_grad_() for x in (depth_k, depth_v)]
    return Contender(attend, [fold(q).requires_grad_(), k, v, *depth], fold(dout), unfold)


def depth_free_calls(causal: bool) -> dict[str, Callable[..., Tensor]]:
    """Plain attention on (q, k, v), called directly."""

    def sdpa(backend: SDPBackend, *tensors: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)

    calls: dict[str, Callable[..., Tensor]] = {
        "SDPA flash-attn 2": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
        "SDPA cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    }
    if flash := peer("flash_attn.cute"):
        calls["flash-attn 4"] = lambda *qkv: flash.flash_attn_func(*qkv, causal=causal)[0]
    return calls


def depth_free_peers(inputs: Inputs, dout: Tensor, causal: bool) -> dict[str, Contender]:
    calls = depth_free_calls(causal)
    return {name: Contender(attend, inputs[:3], dout) for name, attend in calls.items()}


def race(field: dict[str, Contender], forward_only: Collection[str] = ()) -> dict[str, Any]:
    """Times `auto` and its peers in eager mode, and in CUDA graphs, which leave the host out."""
    passes: dict[str, dict[str, Step]] = {
        "forward": {name: each.forward for name, each in field.items()},
        "forward+backward": {x: each.train for x, each in field.items() if x not in forward_only},
    }
    report: dict[str, Any] = {}
    for label, steps in passes.items():
        for mode, wrap in (("", lambda step: step), (" in a graph", graphed)) if steps else ():
            times = median_ms({name: wrap(step) for name, step in steps.items()})
            peers = [ms for name, ms in times.items() if name != "auto"]
            report[label + mode] = (
                times | {"speed-up": min(peers) / times["auto"]} if peers else times
            )
    return report


def relative_error(value: Tensor, exact: Tensor) -> float:
    return float((value.float() - exact.float()).norm() / exact.float().norm())


def require_within(label: str, value: Tensor, exact: Tensor, tolerance: float) -> None:
    error = relative_error(value, exact)
    if not error < tolerance:
        raise SystemExit(f"{label} is off by {error:.3g} of its norm")


def in_float32(contender: Contender) -> Contender:
    """One of ours on the `torch` backend, as the yardstick for the rest."""
    wide = [x.detach().float().requires_grad_() for x in contender.inputs]
    attend = functools.partial(contender.attend, backend="torch")
    return Contender(attend, wide, contender.dout.float())


def require_close(label: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for name, value, exact in zip(RESULTS, results, expected, strict=False):
        require_within(f"{label}: {name}", value, exact, TOLERANCE)


def check(
    contenders: dict[str, Contender], inputs: Sequence[Tensor], dout: Tensor, **options: Any
) -> None:
    """Compares the last sample's last tokens with float64, and the rest between contenders.

    Under a causal mask, only the last queries contribute to the last keys' gradients.
    """
    last = slice(-64 if options.get("causal", True) else None, None)
    pieces = [x[-1:] if index in (1, 2) else x[-1:, last] for index, x in enumerate(inputs)]
    pieces = [x.detach().double().requires_grad_() for x in pieces]
    exact = ours("torch", pieces, dout[-1:, last].double(), **options).train()
    first = None
    for name, contender in contenders.items():
        progress(f"  checking {name}")
        results = contender.to_our_layout(contender.train())
        require_close(name, [x[-1:, last] for x in results], [x[:, last] for x in exact])
        first = first or results[:4]
        require_close(f"{name} against the first contender", results, first)
