"""Runs vLLM's GPU wheel on a CPU: PyTorch stands in for its layers, and Triton is interpreted."""

import torch
import torch.nn.functional as F
from vllm.platforms.cpu import CpuPlatform

from tests import interpreter


def _experts(output, x, w13, w2, _bias, _down_bias, shares, chosen, *options):
    assert "silu" in options
    gate, up = torch.einsum("tefd,td->tef", w13[chosen], x).chunk(2, -1)
    output.copy_(torch.einsum("tedf,tef,te->td", w2[chosen], F.silu(gate) * up, shares))


class WithoutKernels(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        interpreter.enable()
        if not hasattr(torch.ops._C, "init_cpu_memory_env"):
            torch.ops._C.init_cpu_memory_env = lambda nodes: None
            torch.ops._C.prepack_moe_weight = lambda weight, output, isa: output.copy_(weight)
            torch.ops._C.cpu_fused_moe = _experts
            torch.library.define("_C::rotary_embedding", "() -> ()")  # A pass looks it up.

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        compilation.custom_ops, mode = ["none"], compilation.mode
        super().check_and_update_config(vllm_config)
        # So the graph is split at each attention, as it is on a GPU.
        compilation.mode, compilation.compile_sizes = mode, []
