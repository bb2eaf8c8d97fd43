"""Runs vLLM's GPU wheel on a CPU: PyTorch stands in for its layers, and Triton is interpreted."""

import torch
import torch.nn.functional as F
from vllm.platforms.cpu import CpuPlatform

from tests import interpreter

# One of vLLM's compiler passes compares the graph's operators with these.
_LOOKED_UP = """rotary_embedding rms_norm fused_add_rms_norm silu_and_mul silu_and_mul_quant
fused_qk_norm_rope rms_norm_static_fp8_quant fused_add_rms_norm_static_fp8_quant
rms_norm_dynamic_per_token_quant"""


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
            for name in _LOOKED_UP.split():
                torch.library.define(f"_C::{name}", "() -> ()")

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        compilation.custom_ops, mode = ["none"], compilation.mode
        super().check_and_update_config(vllm_config)
        # So the graph is split at each attention, as it is on a GPU.
        compilation.mode, compilation.compile_sizes = mode, []
