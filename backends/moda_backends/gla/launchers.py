"""Launches gated linear attention on our kernels."""

from typing import Any, Literal

import torch
from torch import Tensor

from moda_backends.core.gpu import describe
from moda_backends.core.tensors import ceil_div
from moda_backends.gla.arguments import gate_view, head_chunks, job_count, limits, state_view
from moda_backends.gla.call import GLACall
from moda_backends.gla.kernels import chunks, scan
from moda_backends.gla.operator import chunks_of, empty_gated, work_dtype
from moda_backends.gla.tiles import GLAKernel, GLATiles, chunk_size, fits_hopper, gla_tiles
from moda_backends.triton_common.compiling import compiled_together
from moda_backends.triton_common.launch import (
    dense,
    partials,
    precision,
    suits_bulk_copies,
    summed,
    view,
)
from moda_backends.triton_common.launch_cache import cached, start
from moda_backends.triton_common.support import has_known_gluon
from moda_backends.triton_common.tiles import MIN_TILE, width


def _tiles(kernel: GLAKernel, call: GLACall) -> GLATiles:
    q = call.q
    narrow = q.dtype == torch.bfloat16
    return gla_tiles(
        kernel, narrow, call.per_channel, q.shape[3], call.v.shape[3], describe(q.device)
    )


def _precision(dtype: torch.dtype) -> str | None:
    """float16 lacks the range for states and decays, so it is multiplied as TF32."""
    if dtype == torch.float16:
        return "ieee" if torch.version.hip else "tf32"
    return precision(dtype, 0)


def _launch(
    kernel: Any, per_head: int, tiles: GLATiles, call: GLACall, *args: Any, **constants: Any
) -> None:
    (_, tokens, heads, _), dim = call.v.shape, call.q.shape[3]
    constants.setdefault("GROUP", call.group or 1)
    args += (call.sequences, tokens, heads, call.scale, dim, call.v.shape[3])
    args += (_precision(call.q.dtype), chunk_size(call.q.dtype), tiles.keys, tiles.values)
    if tiles.registers:
        constants["maxnreg"] = tiles.registers
    start(
        kernel, per_head * heads, *args, num_warps=tiles.warps, num_stages=tiles.stages, **constants
    )


def _launch_by_chunk(name: Literal["prepare", "backward"], call: GLACall, *args: Any) -> None:
    # Here ptxas 12.8 leaves some wgmma descriptors unset, so these use Ampere's instructions.
    options = {"arch": "sm80"} if describe(call.q.device).capability == 90 else {}
    usual, args = _tiles(name, call), (*args, limits(call))
    runs = {chunks.MILD.value: usual}
    if call.per_channel:
        runs[chunks.TILED.value] = _tiles("prepare_tiled", call) if name == "prepare" else usual
        runs[chunks.LISTED.value] = usual._replace(keys=MIN_TILE)
    for kind, tiles in runs.items():
        _launch(getattr(chunks, name), chunks_of(call), tiles, call, *args, KIND=kind, **options)


def _gated(call: GLACall) -> tuple[Tensor, ...]:
    if not call.per_channel:
        return ()
    gated = empty_gated(call)
    args = (*map(view, (*gated, call.q, call.k)), gate_view(call.g))
    _launch_by_chunk("prepare", call, *args)
    return gated


def _empty_masks(call: GLACall) -> Tensor:
    """For `tree.write_masks`."""
    size = chunk_size(call.q.dtype)
    return call.q.new_empty(2 * (size.bit_length() - 1), size, size, dtype=work_dtype(call))


def _scan(
    call: GLACall, tiles: GLATiles, gated: tuple[Tensor, ...], final: Tensor | None, *back: Any
) -> Tensor:
    """Returns the `partials` of out, or of dv if `back` is the kernel's `dout` to `dstates`."""
    q, k, weights, g = (
        map(view, gated[:4]) if gated else (view(call.q), view(call.k), None, gate_view(call.g))
    )
    key_tiles = ceil_div(call.q.shape[3], tiles.keys)
    parts = partials(call.v, key_tiles)
    programs = job_count(call, call.v.shape[3], tiles.values) * key_tiles * (2 if back else 1)
    args = (view(parts), q, k, view(call.v), state_view(call.initial_state), state_view(final))
    rest = (*(back or (None,) * 5), g, weights, dense(call.cu_seqlens))
    _launch(scan.scan, programs, tiles, call, *args, *rest, GROUP=1 if gated else call.group or 1)
    return parts


def _step(call: GLACall, out: Tensor, final: Tensor | None) -> None:
    tiles = _tiles("step", call)
    tensors = (
        *map(view, (out, call.q, call.k, call.v)),
        state_view(call.initial_state),
        state_view(final),
    )
    args = (*tensors, gate_view(call.g), dense(call.cu_seqlens))
    _launch(scan.step, job_count(call, call.v.shape[3], tiles.values), tiles, call, *args)


def _suits_hopper(call: GLACall, dout: Tensor | None = None) -> bool:
    """For the forward or, given `dout`, for the backward."""
    q, k, v = call[:3]
    return (
        fits_hopper(call, dout is not None)
        and describe(q.device).capability == 90
        and has_known_gluon()
        and all(x is None or suits_bulk_copies(x) for x in (q, k, v, dout))
        # Bulk copies must also reach the chunks' states.
        and head_chunks(call) * width(q.shape[3]) * width(v.shape[3]) < 2**34
    )


@cached
@compiled_together
def _forward(call: GLACall, keep: bool) -> tuple[Tensor, ...]:
    state = call.empty_state()
    final = state if call.return_state else None
    if call.is_step and not keep:
        _step(call, out := call.v.new_empty(call.v.shape), final)
        return out, state
    if _suits_hopper(call):
        from moda_backends.gla import hopper

        return hopper.forward(call, final), state
    gated = _gated(call)
    return _scan(call, _tiles("scan", call), gated, final), state, *(gated if keep else ())


def forward(call: GLACall, keep: bool = False) -> tuple[Tensor, ...]:
    out, *rest = _forward(call, keep)
    return summed(out, call.v), *rest


def _backward_by_chunk(
    call: GLACall, dout: Tensor, dfinal: Tensor | None, dg: Tensor | None, dinitial: Tensor | None,
    *gated: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns dq and dk for each head of v, and the `partials` of dv."""
    gated = gated or _gated(call)
    heads, dim = call.v.shape[2], call.q.shape[3]
    dq, dk = (call.q.new_empty(*call.v.shape[:3], dim) for _ in range(2))
    tiles = _tiles("scan_both_ways", call)
    shape = (chunks_of(call), call.v.shape[3], heads, dim)
    states, dstates = (view(dq.new_empty(shape, dtype=work_dtype(call))) for _ in range(2))
    ends = state_view(dinitial), state_view(dfinal)
    dv = _scan(call, tiles, gated, None, view(dout), *ends, states, dstates)

    args = view(dq), view(dk), gate_view(dg), *map(view, call[:3]), gate_view(call.g)
    of_channels = (*map(view, gated[3:]), _empty_masks(call)) if gated else (None,) * 3
    _launch_by_chunk("backward", call, *args, view(dout), states, dstates, *of_channels)
    return dq, dk, dv


@cached
@compiled_together
def _backward(call: GLACall, dout: Tensor, dfinal: Tensor | None, *gated: Tensor) -> dict[str, Any]:
    dg, dinitial = (
        None if x is None else x.new_empty(x.shape) for x in (call.g, call.initial_state)
    )
    given = call, dout, dfinal if call.return_state else None, dg, dinitial
    if _suits_hopper(call, dout):
        from moda_backends.gla import hopper

        dq, dk, dv = hopper.backward(*given)
    else:
        dq, dk, dv = _backward_by_chunk(*given, *gated)
    return {"q": dq, "k": dk, "v": dv, "g": dg, "initial_state": dinitial}


def backward(call: GLACall, dout: Tensor, dfinal: Tensor | None, *gated: Tensor) -> dict[str, Any]:
    if dout.stride(3) != 1:  # as a sum's gradient is. A copy costs less than reading it so.
        dout = dout.contiguous()
    grads = _backward(call, dout, dfinal, *gated)
    for name in ("q", "k") if call.group else ():
        grads[name] = grads[name].unflatten(2, (-1, call.group)).sum(3)
    return grads | {"v": summed(grads["v"], call.v)}
