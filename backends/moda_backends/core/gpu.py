"""The few facts about a device that choose its tiles and backends."""

import functools
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    capability: int  # 90 for NVIDIA's sm90; 0 for AMD
    shared_memory: int  # bytes that one block may use
    sms: int  # streaming multiprocessors
    bus: float = 3e6  # bytes that it copies in a microsecond; an H100's by default


# What Triton's interpreter pretends to be, so that CPU tests cover the tiles that ship.
HOPPER = Gpu(capability=90, shared_memory=232_448, sms=132)


@functools.cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return HOPPER
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu(0, properties.shared_memory_per_block, properties.multi_processor_count)
    return Gpu(
        properties.major * 10 + properties.minor,
        properties.shared_memory_per_block_optin,
        properties.multi_processor_count,
        # Two transfers a cycle, in kHz and bits. A copy reaches nine tenths of that peak.
        0.9 * properties.memory_clock_rate * properties.memory_bus_width / 4e3 or HOPPER.bus,
    )
