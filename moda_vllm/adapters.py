"""Applies the depth parameters of LoRA adapters, each to its own requests' tokens.

vLLM refuses an adapter with `modules_to_save`, and has no hook for them. So it is shown a copy
without ours, and we follow the row that it gives each adapter.
"""

import functools
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from moda_dispatch.hf.patches import wrap
from moda_dispatch.nn.attention import PER_HEAD
from moda_vllm import internals

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Under PEFT each is inside a module of its own name.
_IN_PEFT = re.compile(rf"\.({'|'.join(PER_HEAD)})\.\1$")


def plain_name(name: str) -> str:
    return _IN_PEFT.sub(r".\1", name)


class Adapters:
    """One layer's depth parameters, with a row for each adapter that vLLM holds."""

    def __init__(self, model: Any, rows: int, heads: int, device: torch.device) -> None:
        self.model = model
        self.values = torch.zeros(len(PER_HEAD), rows, heads, dtype=torch.float32, device=device)
        self.given = torch.zeros(len(PER_HEAD), rows, 1, dtype=torch.bool, device=device)

    def set(self, row: int, which: int, value: Tensor | None) -> None:
        self.given[which, row] = value is not None
        if value is not None:
            self.values[which, row] = value

    def per_token(self, own: list[Any], tokens: int) -> list[Any]:
        """[tokens, heads] for each of the model's `own` parameters that is not None."""
        (mapping,) = self.model.lora_manager.punica_wrapper_mapping.values()
        # -1 means no adapter. The rows of tokens that only pad a CUDA graph may be anything.
        asked = mapping._token_lora_indices[:tokens]
        row = asked.clamp(0, self.values.shape[1] - 1)
        is_given = self.given[:, row] & (asked == row)[:, None]
        each = zip(self.values[:, row], is_given, own, strict=True)
        return [x if x is None else values.where(given, x) for values, given, x in each]


def _checked(model: Any, name: str, value: Tensor, adapter: str) -> tuple[str, Tensor]:
    """The name in vLLM's model, and this rank's heads."""
    name = plain_name(name).removeprefix("base_model.model.")
    name = model.hf_to_vllm_mapper.map_name(name)
    own, ranks = dict(model.named_parameters()).get(name), model.tp_group
    if own is None or value.shape != (len(own) * ranks.world_size,):
        raise ValueError(
            f"the adapter {adapter} has a {name} of shape {list(value.shape)}, which this model "
            "lacks: it was trained on another"
        )
    return name, value.chunk(ranks.world_size)[ranks.rank_in_group]


def _loading(stock: Any, worker: Any, request: Any) -> Any:
    model = worker._adapter_manager.model
    if not hasattr(model, "depth_layers") or not request.lora_path:
        return stock(worker, request)
    folder = Path(internals.get_adapter_absolute_path(request.lora_path))
    if not (folder / _WEIGHTS).is_file():
        return stock(worker, request)
    config, weights = json.loads((folder / _CONFIG).read_bytes()), load_file(folder / _WEIGHTS)
    ours = [name for name in weights if name.endswith(PER_HEAD)]
    depth = dict(_checked(model, x, weights.pop(x), request.lora_name) for x in ours)
    others = [x for x in config.get("modules_to_save") or () if not x.endswith(PER_HEAD)]
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, _CONFIG).write_text(json.dumps(config | {"modules_to_save": others or None}))
        save_file(weights, Path(copy, _WEIGHTS))
        adapter = stock(worker, msgspec.structs.replace(request, lora_path=copy))
    adapter.depth = depth
    return adapter


def _activating(stock: Any, manager: Any, number: int) -> Any:
    if is_new := stock(manager, number):
        row = manager.lora_index_to_id.index(number)
        given = getattr(manager.get_adapter(number), "depth", {})
        for path, layer in getattr(manager.model, "depth_layers", {}).items():
            for which, name in enumerate(PER_HEAD):
                layer.adapters.set(row, which, given.get(f"{path}.{name}"))
    return is_new


@functools.cache
def follow_vllm() -> None:
    wrap(internals.WorkerLoRAManager, "_load_adapter", _loading)
    wrap(internals.LoRAModelManager, "activate_adapter", _activating)
