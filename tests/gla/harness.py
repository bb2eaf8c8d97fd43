"""Gated linear attention's float64 reference, and cases to run against it."""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from moda_dispatch import gla_attention
from tests.harness import (
    DEVICE,
    HALF,
    Allowance,
    cast,
    check_each_run,
    differentiate,
    poison_free_memory,
    randn,
)

OPERATOR = gla_attention


def _recurrence(q, k, v, g, state):
    """Step by step, on [B, T, H, D]. States are float32 at least, as in every implementation."""
    out = [v[:, :0]]
    for t in range(q.shape[1]):
        state = g[:, t, :, :, None].exp() * state + k[:, t, :, :, None] * v[:, t, :, None, :]
        out.append((q[:, t, :, None, :] @ state.to(q.dtype)).transpose(1, 2))
    return torch.cat(out, 1), state


def reference(q, k, v, g=None, scale=None, initial_state=None, return_state=False, cu_seqlens=None):
    wide = torch.promote_types(q.dtype, torch.float32)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    g = q.new_zeros(q.shape[:3]) if g is None else g
    g = (g if g.ndim == 4 else g[..., None]).to(wide)
    count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    states = (
        q.new_zeros(count, *q.shape[2:], v.shape[3]) if initial_state is None else initial_state
    )
    # Empty slices keep every input in the graph.
    states = states.to(wide) + sum(x[:0].sum() for x in (q, k, v, g))
    if cu_seqlens is None:
        out, final = _recurrence(q, k, v, g, states)
    else:
        out, final = torch.zeros_like(v) + v[:0].sum(), states.clone()
        for n, span in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            pieces = (x[:, slice(*span)] for x in (q, k, v, g))
            out[:, slice(*span)], final[n : n + 1] = _recurrence(*pieces, states[n : n + 1])
    out = out * (q.shape[3] ** -0.5 if scale is None else scale)
    return (out, final) if return_state else out


@dataclass(frozen=True)
class Case:
    gate: str | None = "channel"  # or "head"
    batch: int = 1
    tq: int = 70
    heads: int = 2 if DEVICE == "cuda" else 1
    group: int = 1  # of those heads, to one of q and k
    dim: int = 16
    v_dim: int | None = None
    dtype: torch.dtype = HALF
    gate_dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    strength: float = 1 / 16  # multiplies logsigmoid(randn)
    constant: float = 0.0  # is added to that
    spikes: tuple = ()  # (token, gate) for every other channel or, with one gate, all of them
    strong: tuple = ()  # channels whose gates are a hundred times the others'
    initial: bool = True
    final: bool = True
    scale: float | None = None
    cu: tuple | None = None

    def arguments(self):
        """Keyword arguments for the operator. Whatever it must not read is NaN."""
        generator, v_dim = torch.Generator().manual_seed(0), self.v_dim or self.dim
        rows, wide = (
            (self.batch, self.tq, self.heads),
            torch.promote_types(self.dtype, torch.float32),
        )
        dims = {"q": self.dim, "k": self.dim, "v": v_dim}
        args = {
            x: randn((*rows, dim), self.layout, self.dtype, generator) for x, dim in dims.items()
        }
        for name in "qk":
            args[name] = args[name][:, :, : self.heads // self.group].detach()
        if self.gate:
            shape = (*rows, self.dim if self.gate == "channel" else 1)
            g = randn(
                shape, self.layout, wide if wide == self.dtype else self.gate_dtype, generator
            )
            g.copy_(F.logsigmoid(g) * self.strength + self.constant)
            if self.gate == "channel":
                g[..., list(self.strong)] *= 100
            for token, value in self.spikes:
                g[:, token : token + 1, :, ::2] = value
            args["g"] = g if self.gate == "channel" else g[..., 0].detach()
        for tensor in args.values() if self.cu else ():
            tensor[:, self.cu[-1] :] = math.nan
        if self.initial:
            shape = (len(self.cu) - 1 if self.cu else self.batch, self.heads, self.dim, v_dim)
            args["initial_state"] = randn(shape, self.layout, wide, generator)
        args = {name: x.requires_grad_() for name, x in args.items()}
        if self.cu:
            args["cu_seqlens"] = torch.tensor(self.cu, device=DEVICE)
        return args | {"scale": self.scale, "return_state": self.final}


def results_of(result, args):
    return differentiate(result, args, args["q"].dtype, ("out", "state"))


def run(backend, args, operator=gla_attention):
    poison_free_memory()
    return results_of(operator(**args, backend=backend), args)


def expected(args):
    """Plain PyTorch rounds the gates and the initial state as it does the other inputs."""

    def run_reference(args, dtype):
        copies = cast(args, dtype)
        return differentiate(reference(**copies), copies, args["q"].dtype, ("out", "state"))

    allowance = Allowance(run_reference, args)
    if "dg" in allowance.exact:
        # With one gate for each head, dg is a sum of q dq - k dk, which cancels under strong decay.
        terms = (args["q"].detach().nan_to_num() * allowance.exact["dq"]).abs().sum(-1)
        noise = 32 * torch.finfo(torch.promote_types(args["q"].dtype, torch.float32)).eps
        allowance.allowed["dg"] += noise * float(terms.max()) if terms.numel() else 0
    return allowance


def check(backend, case):
    args = case.arguments() if isinstance(case, Case) else case
    results = run(backend, args)
    assert results["out"].dtype == args["q"].dtype
    check_each_run(expected(args), results, lambda: run(backend, args))
    return results
