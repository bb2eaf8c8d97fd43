"""Mixture-of-Depths Attention for PyTorch, on the fastest backend that can run each call."""

from moda_backends.core.backend import Backend
from moda_backends.gla.call import GLACall
from moda_backends.hstu.call import HSTUCall
from moda_backends.moda.call import MoDACall
from moda_dispatch.dispatch import BackendUnavailable, Explanation
from moda_dispatch.gla import gla_attention
from moda_dispatch.hstu import hstu_attention
from moda_dispatch.moda import depth_attention, moda_attention, moda_attention_varlen
from moda_dispatch.operators import explain, register_backend
from moda_dispatch.softmax_tools import merge_attention, moda_weights

__version__ = "0.3.0"

__all__ = [
    "Backend",
    "BackendUnavailable",
    "Explanation",
    "GLACall",
    "HSTUCall",
    "MoDACall",
    "depth_attention",
    "explain",
    "gla_attention",
    "hstu_attention",
    "merge_attention",
    "moda_attention",
    "moda_attention_varlen",
    "moda_weights",
    "register_backend",
]
