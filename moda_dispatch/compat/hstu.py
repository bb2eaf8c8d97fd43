"""The entry points of TorchEasyRec's HSTU kernels."""

from torch import Tensor

from moda_dispatch.hstu import hstu_attention


def triton_hstu_mha(
    N: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    sort_by_length: bool = False,
) -> Tensor:
    """`hstu_attention`, which starts the longest sequences first whatever `sort_by_length` is."""
    return hstu_attention(
        *(q, k, v, seq_offsets),
        max_seq_len=N,
        alpha=alpha,
        causal=bool(causal),
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
    )


def triton_cached_hstu_mha(
    N: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
) -> Tensor:
    """`hstu_attention` with `delta_q=True`."""
    return hstu_attention(
        *(delta_q, k, v, seq_offsets),
        max_seq_len=N,
        alpha=alpha,
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        delta_q=True,
    )
