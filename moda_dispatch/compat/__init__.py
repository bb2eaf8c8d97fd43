"""The entry points of the kernels that we replace, by their own names and signatures."""

from moda_dispatch.compat.gla import chunk_gla, fused_recurrent_gla
from moda_dispatch.compat.hstu import triton_cached_hstu_mha, triton_hstu_mha
from moda_dispatch.compat.mamba import mamba_chunk_scan_combined
from moda_dispatch.compat.moda import (
    parallel_fda,
    parallel_moda,
    parallel_moda_chunk_visible,
    parallel_moda_v17,
)
from moda_dispatch.compat.simple_gla import (
    chunk_simple_gla,
    fused_chunk_simple_gla,
    fused_recurrent_simple_gla,
    parallel_simple_gla,
)

__all__ = [
    "chunk_gla",
    "chunk_simple_gla",
    "fused_chunk_simple_gla",
    "fused_recurrent_gla",
    "fused_recurrent_simple_gla",
    "mamba_chunk_scan_combined",
    "parallel_fda",
    "parallel_moda",
    "parallel_moda_chunk_visible",
    "parallel_moda_v17",
    "parallel_simple_gla",
    "triton_cached_hstu_mha",
    "triton_hstu_mha",
]
