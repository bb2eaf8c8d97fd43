"""Layers for building MoDA models."""

from moda_dispatch.arguments import slot_layers as checked_slot_layers
from moda_dispatch.nn.attention import MoDAttention
from moda_dispatch.nn.block import MoDABlock
from moda_dispatch.nn.cache import KVCache
from moda_dispatch.nn.context_parallel import ContextParallel
from moda_dispatch.nn.depth_share import record_depth_share
from moda_dispatch.nn.heads import HeadNorm
from moda_dispatch.nn.parallelize import tensor_parallel
from moda_dispatch.nn.rotary import Rotation
from moda_dispatch.nn.stream import SAVED_OPERATORS, DepthStream

__all__ = [
    "SAVED_OPERATORS",
    "ContextParallel",
    "DepthStream",
    "HeadNorm",
    "KVCache",
    "MoDABlock",
    "MoDAttention",
    "Rotation",
    "checked_slot_layers",
    "record_depth_share",
    "tensor_parallel",
]
