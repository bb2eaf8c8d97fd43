"""HSTU attention: the jagged SiLU attention of generative recommenders."""

from torch import Tensor

from moda_backends.hstu.backends import TORCH, TRITON
from moda_backends.hstu.call import HSTUCall
from moda_dispatch import arguments
from moda_dispatch.dispatch import Registry, triton_on_a_gpu

REGISTRY = Registry({backend.name: backend for backend in (TRITON, TORCH)}, triton_on_a_gpu)
_LONGEST = 2**31  # No sequence reaches it, so larger lengths mean the same.


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    *,
    max_seq_len: int,
    alpha: float,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    scaling_seq_len: int | None = None,
    delta_q: bool = False,
    backend: str = "auto",
) -> Tensor:
    """out_i = sum_j silu(alpha q_i.k_j) v_j / max_seq_len, over the keys j that query i sees.

    Each sequence is context tokens, then history, then targets.

    Args:
        q: [total, H, D], or [Z * delta, H, D] with `delta_q`.
        k: [total, H, D].
        v: [total, H, Dv].
        seq_offsets: [Z + 1] int32 or int64 offsets from 0, on q's device or the CPU. Rows after
            the last offset get zero output and zero gradients.
        max_seq_len: divides the output, and does nothing else: longer sequences are served whole.
        alpha: multiplies the logits.
        causal: hide later tokens.
        num_targets: [Z] integers. Targets share one position, and never see each other.
        max_attn_len: see only tokens at most this many positions away; 0 is no limit.
        contextual_seq_len: leading tokens that share one position, and see all of the history.
        min_full_attn_seq_len: the last this many tokens of the history, and then the targets too,
            ignore `max_attn_len`.
        scaling_seq_len: divides the output in place of `max_seq_len`.
        delta_q: q holds only the last `delta` tokens of every sequence. Needs `causal`.
        backend: "auto", a backend's name, or a list of preferences.

    Returns:
        out, shaped like q but with a head size of Dv.
    """
    call = checked_call(
        q, k, v, seq_offsets, max_seq_len=max_seq_len, alpha=alpha, causal=causal, delta_q=delta_q,
        num_targets=num_targets, max_attn_len=max_attn_len, contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len, scaling_seq_len=scaling_seq_len,
    )  # fmt: skip
    out: Tensor = REGISTRY.select(call, backend).run(call)
    return out


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, delta_q: bool) -> None:
    arguments.tensor("q", q, ("Z * delta" if delta_q else "total", "H", "D"))
    arguments.tensor("k", k, ("total", "H", "D"))
    arguments.tensor("v", v, ("total", "H", "Dv"))
    total, (_, heads, dim), v_dim = (k if delta_q else q).shape[0], q.shape, v.shape[2]
    arguments.shape("k", k, ("total", "H", "D"), (total, heads, dim))
    arguments.shape("v", v, ("total", "H", "Dv"), (total, heads, v_dim))
    if heads == 0 or dim == 0 or v_dim == 0:
        raise ValueError(f"H, D and Dv must be at least 1, got {heads}, {dim} and {v_dim}")


def _check_lengths(offsets: Tensor, num_targets: Tensor | None, delta: int) -> None:
    """Every sequence must hold its targets and delta."""
    lengths = offsets.diff()
    if len(short := (lengths < delta).nonzero()):
        raise ValueError(
            f"delta_q needs every sequence to include its {delta} new tokens, "
            f"but sequence {int(short[0])} has {int(lengths[short[0]])}"
        )
    if num_targets is not None:
        if len(bad := ((num_targets < 0) | (num_targets > lengths)).nonzero()):
            raise ValueError(
                f"num_targets must be from 0 to each sequence's length, got "
                f"{int(num_targets[bad[0]])} for the {int(lengths[bad[0]])} tokens of sequence "
                f"{int(bad[0])}"
            )


_fitting = arguments.reading_values("lengths", "Tensor? num_targets, SymInt delta", _check_lengths)


def _bounds(
    q: Tensor, k: Tensor, seq_offsets: Tensor, num_targets: Tensor | None, delta_q: bool
) -> tuple[Tensor, Tensor | None, int | None]:
    """Returns the offsets and the targets on q's device, and delta."""
    arguments.indices("seq_offsets", seq_offsets, "Z + 1")
    device = seq_offsets.device if seq_offsets.is_cpu else q.device
    offsets = arguments.unread_offsets("seq_offsets", seq_offsets, k.shape[0], device)
    sequences = offsets.shape[0] - 1
    delta = q.shape[0] // max(sequences, 1) if delta_q else 0
    if delta_q and delta * sequences != q.shape[0]:
        raise ValueError(
            f"with delta_q, q must have the same number of rows for each of the {sequences} "
            f"sequences, got {q.shape[0]} rows"
        )
    readable_targets = None
    if num_targets is not None:
        arguments.indices("num_targets", num_targets, "Z")
        arguments.shape("num_targets", num_targets, ("Z",), (sequences,))
        if num_targets.is_cpu:
            readable_targets, num_targets = num_targets, arguments.sent(num_targets, q.device)
        arguments.same_device("num_targets", num_targets, q.device)
    if offsets.is_cpu:
        offsets = _fitting(offsets, readable_targets, delta).to(q.device, non_blocking=True)
    return offsets, num_targets, delta if delta_q else None


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    max_seq_len: int,
    alpha: float,
    causal: bool,
    num_targets: Tensor | None,
    max_attn_len: int,
    contextual_seq_len: int,
    min_full_attn_seq_len: int,
    scaling_seq_len: int | None,
    delta_q: bool,
) -> HSTUCall:
    causal, delta_q = arguments.flag("causal", causal), arguments.flag("delta_q", delta_q)
    if delta_q and not causal:
        raise ValueError("delta_q needs causal=True, got causal=False")
    _check_shapes(q, k, v, delta_q)
    divides = scaling_seq_len is None and k.shape[0] > 0
    divisor = max(arguments.integer("max_seq_len", max_seq_len, 1 if divides else 0), 1)
    if scaling_seq_len is not None:
        divisor = arguments.integer("scaling_seq_len", scaling_seq_len, 1)
    if divisor >= 2**63:  # An operator's integers have 64 bits.
        name = "max_seq_len" if scaling_seq_len is None else "scaling_seq_len"
        raise ValueError(f"{name} must be less than 2^63")
    alpha = arguments.finite("alpha", alpha, q.dtype)
    window = min(arguments.integer("max_attn_len", max_attn_len, 0), _LONGEST)
    context = min(arguments.integer("contextual_seq_len", contextual_seq_len, 0), _LONGEST)
    full = min(arguments.integer("min_full_attn_seq_len", min_full_attn_seq_len, 0), _LONGEST)
    if dtype := arguments.common_dtype({"q": q, "k": k, "v": v}):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    offsets, targets, delta = _bounds(q, k, seq_offsets, num_targets, delta_q)
    return HSTUCall(q, k, v, offsets, targets, alpha, divisor, causal, window, context, full, delta)
