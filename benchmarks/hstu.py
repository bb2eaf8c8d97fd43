"""HSTU attention beside the legacy kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.timing import median_ms
from moda_dispatch import hstu_attention

SEQUENCES, SHORTEST, LONGEST, HEADS = 128, 128, 2048, 4
WINDOW, DELTA = 256, 16


@functools.cache
def _offsets() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(SHORTEST, LONGEST + 1, (SEQUENCES,), generator=generator)
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def random_inputs(
    dim: int, delta: int | None = None, device: str = "cuda"
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Returns [q, k, v], dout and the offsets."""
    keys = int(_offsets()[-1])
    queries = keys if delta is None else SEQUENCES * delta
    dout, *qkv = (
        torch.randn(rows, HEADS, dim, device=device, dtype=torch.bfloat16)
        for rows in (queries, queries, keys, keys)
    )
    return [x.requires_grad_() for x in qkv], dout, _offsets().to(device)


def ours(dim: int = 128, window: int = 0, delta: int | None = None, **options: Any) -> Contender:
    inputs, dout, offsets = random_inputs(dim, delta)
    options |= {"max_seq_len": LONGEST, "alpha": dim**-0.5, "max_attn_len": window}
    attend = functools.partial(hstu_attention, seq_offsets=offsets, delta_q=bool(delta), **options)
    return Contender(attend, inputs, dout)


def _field(dim: int, window: int, delta: int | None) -> dict[str, Contender]:
    field = {"auto": ours(dim, window, delta)}
    if legacy := contenders.peer("legacy_hstu"):
        offsets = _offsets().cuda()

        def attend(sort: bool, *qkv: Tensor) -> Any:
            args = (LONGEST, dim**-0.5, *qkv, offsets)
            if delta:
                return legacy.triton_cached_hstu_mha(*args, max_attn_len=window)
            return legacy.triton_hstu_mha(*args, True, max_attn_len=window, sort_by_length=sort)

        for name, sort in (("legacy", False), ("legacy, sorted", True))[: 1 if delta else 2]:
            field[name] = field["auto"]._replace(attend=functools.partial(attend, sort))
    return field


def _compare(dim: int = 128, window: int = 0, delta: int | None = None) -> dict[str, Any]:
    field = _field(dim, window, delta)
    exact = contenders.in_float32(field["auto"]).train()
    for name, each in field.items():
        contenders.require_close(name, [each.forward()] if delta else each.train(), exact)
    return contenders.race(field, forward_only=field if delta else ())


def _rate(length: int, dim: int = 128) -> dict[str, float]:
    """TFLOP/s on sequences of one length. It counts half the pairs, and five backward products."""
    dout, *qkv = (
        torch.randn(SEQUENCES * length, HEADS, dim, device="cuda", dtype=torch.bfloat16)
        for _ in range(4)
    )

    def on_last(sequences: int) -> Contender:
        offsets, rows = torch.arange(sequences + 1, device="cuda") * length, sequences * length
        options = {"seq_offsets": offsets, "max_seq_len": length, "alpha": dim**-0.5}
        inputs = [x[-rows:].requires_grad_() for x in qkv]
        return Contender(functools.partial(hstu_attention, **options), inputs, dout[-rows:])

    whole, exact = on_last(SEQUENCES), contenders.in_float32(on_last(1)).train()
    contenders.require_close(f"length {length}", [x[-length:] for x in whole.train()], exact)
    times = median_ms({"forward": whole.forward, "forward+backward": whole.train}, rounds=3)
    product, counts = SEQUENCES * HEADS * length**2 * dim, {"forward": 2, "forward+backward": 7}
    return {name: counts[name] * product / ms / 1e9 for name, ms in times.items()}


def run() -> dict[str, Any]:
    return {
        "D=128": _compare(),
        "D=64": _compare(64),
        f"D=128, a window of {WINDOW}": _compare(window=WINDOW),
        f"D=128, delta={DELTA}": _compare(delta=DELTA),
        "TFLOP/s": {f"length {x}": _rate(x) for x in (1024, 2048, 16384)},
    }
