"""Lets torchtitan's trainer, which expects an accelerator, run on a CPU."""

import os
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

_SET_FACTOR = FSDPModule.set_gradient_divide_factor


def _set_factor(module: Any, factor: float) -> None:
    _SET_FACTOR(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums.


def use() -> None:
    """Call it before importing the rest of torchtitan, which copies these names."""
    memory = SimpleNamespace(total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    meters = {
        "current_device": lambda: 0,
        "get_device_name": lambda device: "CPU",
        "get_device_properties": lambda device: memory,
        "memory_stats": lambda device: {},
        "reset_peak_memory_stats": lambda: None,
        "empty_cache": lambda: None,
    }
    utils.device_type, utils.device_module = "cpu", SimpleNamespace(**vars(torch.cpu) | meters)
    utils.get_local_device = lambda: torch.device("cpu")
    FSDPModule.set_gradient_divide_factor = _set_factor  # type: ignore[assignment,method-assign]
