"""Builds inputs, runs a backend and the reference on them, and compares the results."""

import math
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from moda_dispatch import explain, moda_attention, moda_attention_varlen
from tests import reference

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Triton's interpreter cannot multiply bfloat16.
HALF = torch.bfloat16 if ON_GPU else torch.float16
INPUTS = ("q", "k", "v", "depth_k", "depth_v", "depth_bias")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
ON_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an H100 or H200")

# These must run every case. The vendors' engines may object, and test_engines.py pins down when.
COMPLETE = ("torch", "triton")
OWN_BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.kernels)]
VENDORS = ["cudnn", "flash", "torch_flash"]
BACKENDS = OWN_BACKENDS + (VENDORS if ON_GPU else [])


def randn(shape, layout, dtype, generator):
    """Random values, stored as `layout` says. Memory between and around the elements is NaN."""
    values = torch.randn(shape, generator=generator).to(DEVICE, dtype)
    axes = list(range(len(shape)))
    if layout == "contiguous":
        return values
    if layout in ("outer", "reversed"):  # heads or slots outermost; every axis reversed
        outer = -3 if len(shape) == 5 else -2
        order = axes[::-1] if layout == "reversed" else [axes.pop(outer), *axes]
        return torch.empty_permuted(shape, order, dtype=dtype, device=DEVICE).copy_(values)
    margin = {"sliced": 16, "misaligned": 1}[layout]
    padded = [size + 1 for size in shape[:-1]] + [shape[-1] + 2 * margin]
    buffer = torch.full(padded, math.nan, dtype=dtype, device=DEVICE)
    return buffer[(*(slice(size) for size in shape[:-1]), slice(margin, -margin))].copy_(values)


@dataclass(frozen=True)
class Case:
    batch: int = 2
    tq: int = 33 if ON_GPU else 7  # The interpreter runs a depth program for each token.
    tk: int | None = None
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    v_dim: int | None = None
    slots: int | None = 3
    dtype: torch.dtype = HALF
    layout: str = "contiguous"
    bias: bool = False
    lse: bool = False
    causal: bool = True
    scale: float | None = None
    current_depth: int | None = None
    window: int | None = None
    depth_chunk: int = 1
    kv_start: tuple | None = None
    kv_end: tuple | None = None
    cu_q: tuple | None = None
    cu_k: tuple | None = None
    softcap: float | None = None
    sinks: bool = False
    gate: bool = False
    shown: float | None = None  # the chance that `key_mask` shows a key
    first_key: tuple | None = None  # where sequences start, or () for any integers at all

    def arguments(self):
        """Keyword arguments for the operator. Whatever it must not read is NaN."""
        generator = torch.Generator().manual_seed(0)
        batch = () if self.cu_q else (self.batch,)
        tk, v_dim = self.tq if self.tk is None else self.tk, self.v_dim or self.dim
        shapes = {
            "q": (*batch, self.tq, self.heads, self.dim),
            "k": (*batch, tk, self.kv_heads, self.dim),
            "v": (*batch, tk, self.kv_heads, v_dim),
        }
        if self.slots is not None:
            shapes["depth_k"] = (*batch, self.tq, self.slots, self.kv_heads, self.dim)
            shapes["depth_v"] = (*batch, self.tq, self.slots, self.kv_heads, v_dim)
        args = {name: randn(x, self.layout, self.dtype, generator) for name, x in shapes.items()}
        self._poison_unused(args)
        for name in (
            ["depth_bias"] * self.bias + ["sinks"] * self.sinks + ["depth_gate"] * self.gate
        ):
            dtype = torch.promote_types(self.dtype, torch.float32)
            args[name] = randn((self.heads,), "contiguous", dtype, generator)
        if self.gate:  # test_gate.py has those outside [0, 1], which magnify rounding errors.
            args["depth_gate"].sigmoid_()
        for tensor in args.values():
            tensor.requires_grad_()
        args.update(causal=self.causal, scale=self.scale, window=self.window)
        args.update(current_depth=self.current_depth, return_lse=self.lse)
        if self.cu_q:
            bounds = {"cu_seqlens_q": self.cu_q, "cu_seqlens_k": self.cu_k or self.cu_q}
        else:
            bounds = {"kv_start": self.kv_start, "kv_end": self.kv_end}
            args["depth_chunk"] = self.depth_chunk
        args |= {name: torch.tensor(x, device=DEVICE) for name, x in bounds.items() if x}
        if self.cu_q and not self.cu_k:
            args["cu_seqlens_k"] = args["cu_seqlens_q"]
        return args | self._on_logits(tk, generator)

    def _on_logits(self, tk, generator):
        args = {} if self.softcap is None else {"softcap": self.softcap}
        if self.shown is not None:
            chances = torch.rand(tk, self.batch, generator=generator).T  # not contiguous
            args["key_mask"] = (chances < self.shown).to(DEVICE)
        if self.first_key:
            starts, token = torch.tensor(self.first_key), torch.arange(self.tq) + tk - self.tq
            first = starts[torch.bucketize(token, starts, right=True) - 1]
            args["first_key"] = first.int().to(DEVICE).expand(self.batch, -1)
        elif self.first_key is not None:
            first = torch.randint(-9, tk + 9, (self.batch, self.tq), generator=generator)
            first[0, 0], first[-1, -1] = 2**40, -(2**40) + 3
            args["first_key"] = first.to(DEVICE)
        return args

    def _poison_unused(self, args):
        for name, tensor in args.items():
            is_key = name in ("k", "v")
            if name.startswith("depth") and self.current_depth is not None:
                tensor[..., self.current_depth :, :, :] = math.nan
            if self.cu_q:
                tensor[(self.cu_k or self.cu_q if is_key else self.cu_q)[-1] :] = math.nan
            for sample, start in enumerate(self.kv_start or () if is_key else ()):
                tensor[sample, :start] = math.nan
            for sample, end in enumerate(self.kv_end or () if is_key else ()):
                tensor[sample, end:] = math.nan


def operator_for(args):
    return moda_attention_varlen if "cu_seqlens_q" in args else moda_attention


def validated(args, operator=None):
    """The call that a backend would get."""
    with mock.patch("moda_dispatch.dispatch.Registry.select", side_effect=StopIteration) as spy:
        with pytest.raises(StopIteration):
            (operator or operator_for(args))(**args)
    return spy.call_args.args[0]


def objections(backend, args):
    return explain(operator_for(args), **args).objections[backend]


def skip_if_it_objects(backend, args):
    if backend in VENDORS and (reasons := objections(backend, args)):
        pytest.skip(f"{backend} {reasons[0]}")


def poison_free_memory():
    """Leaves NaN where the GPU's allocator will put the next results."""
    if ON_GPU:
        sizes = [2**18] * 8 + [2**23] * 2
        [torch.full((size,), math.nan, dtype=torch.bfloat16, device=DEVICE) for size in sizes]


def upstream_gradients(outputs, dtype):
    generator = torch.Generator().manual_seed(1)
    return [randn(x.shape, "contiguous", dtype, generator).to(x.dtype) for x in outputs]


def differentiate(result, args, dtype, names=("out", "lse")):
    """The results and every gradient, for fixed random upstream gradients rounded to `dtype`."""
    outputs = result if isinstance(result, tuple) else (result,)
    upstream = upstream_gradients(outputs, dtype)
    wanted = {name: x for name, x in args.items() if torch.is_tensor(x) and x.requires_grad}
    results = dict(zip(names, (x.detach() for x in outputs), strict=False))
    if wanted:
        poison_free_memory()
        grads = torch.autograd.grad(outputs, [*wanted.values()], upstream, materialize_grads=True)
        results |= {f"d{name}": grad for name, grad in zip(wanted, grads, strict=True)}
    return results


def run(backend, args, operator=None):
    poison_free_memory()
    result = (operator or operator_for(args))(**args, backend=backend)
    return differentiate(result, args, args["q"].dtype)


def cast(args, dtype):
    """The arguments, with fresh copies of the floating-point tensors."""
    floats = {name: x for name, x in args.items() if torch.is_tensor(x) and x.is_floating_point()}
    return args | {
        name: x.detach().to(dtype).requires_grad_(x.requires_grad) for name, x in floats.items()
    }


def run_reference(args, dtype):
    rounding, args = args["q"].dtype, cast(args, dtype)
    return_lse = args.pop("return_lse", False)
    result = (reference.moda_packed if "cu_seqlens_q" in args else reference.moda)(**args)
    return differentiate(result if return_lse else result[0], args, rounding)


def _largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _error(value, exact):
    """The largest difference, where equal infinities agree and NaN agrees with nothing."""
    return _largest(torch.where(value == exact, 0, value.double() - exact.double()))


class Allowance:
    """The float64 results, and for each an allowance of twice plain PyTorch's error.

    One unit in the last place comes on top, because plain PyTorch can be exact by luck. float32
    and float64 get 32, for approximate exponentials. `cancellation` is for true values of 0.
    """

    def __init__(self, reference, args, more_units=0, cancellation=0):
        dtype = args["q"].dtype
        self.exact, plain = reference(args, torch.float64), reference(args, dtype)
        units = torch.finfo(dtype).eps * ((32 if dtype.itemsize > 2 else 1) + more_units)
        self.allowed = {
            name: 2 * _error(plain[name], exact)
            + units * _largest(exact.nan_to_num(neginf=0))
            + cancellation
            for name, exact in self.exact.items()
        }

    def check(self, results):
        assert results.keys() == self.exact.keys()
        for name, exact in self.exact.items():
            assert results[name].shape == exact.shape, name
            error = _error(results[name], exact)
            assert error <= self.allowed[name], f"{name}: {error:.3g} > {self.allowed[name]:.3g}"

    def check_agreement(self, first, second):
        for name, allowed in self.allowed.items():
            assert _error(first[name], second[name]) <= allowed, name


class Expected(Allowance):
    """For MoDA. float32 and float64 get one more unit for each unit of lse: a backward that
    recomputes exp(logit - lse) inherits the rounding of lse as a relative error.
    """

    def __init__(self, args):
        dtype, more_units = args["q"].dtype, 0
        if dtype.itemsize > 2:
            lse = run_reference(args | {"return_lse": True}, torch.float64)["lse"]
            more_units = _largest(lse.nan_to_num(neginf=0))
        super().__init__(run_reference, args, more_units, 1e-13 if dtype == torch.float64 else 1e-5)


def check_each_run(expected, first, run_again):
    """On a GPU, a launcher's second or third run is recorded, and the next comes from the cache."""
    expected.check(first)
    for _ in range(3 * ON_GPU):
        expected.check(run_again())


def check(backend, case):
    """Runs a Case, or ready arguments, against the reference. Returns the backend's results."""
    args = case.arguments() if isinstance(case, Case) else case
    skip_if_it_objects(backend, args)
    results = run(backend, args)
    assert results["out"].dtype == args["q"].dtype
    check_each_run(Expected(args), results, lambda: run(backend, args))
    return results
