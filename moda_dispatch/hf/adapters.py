"""Makes each new PEFT adapter train and save depth's parameters.

`modules_to_save` takes only modules, so while an adapter has it, each parameter is one. PEFT has
no hook for that: we wrap the functions that add an adapter's modules and take them out.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import is_peft_available

from moda_backends.core.callers import first_arguments
from moda_dispatch.hf.patches import wrap
from moda_dispatch.nn.attention import PER_HEAD


class DepthParameter(nn.Module):
    like: Tensor

    def __init__(self, name: str, value: nn.Parameter) -> None:
        super().__init__()
        # Under its own name, code that picks parameters by their names' ends still finds it. Not
        # by assignment, which while PEFT loads with little memory would put it on the meta device.
        self._parameters[name] = value
        self.register_buffer("like", value.new_empty(0), persistent=False)

    def forward(self) -> Tensor:
        (name,) = self._parameters
        value: Tensor = getattr(self, name).clone()  # FSDP may free it as this returns.
        return value


# PEFT models that release 0.2.0 pickled name these.
DepthBias, _refuse_late_request = DepthParameter, lambda *_: None


def _held(model: nn.Module, kind: Any) -> list[tuple[Any, str]]:
    """Each attention that has one of depth's parameters as this kind of thing, and its name."""
    found = (x for x in model.modules() if not isinstance(x, DepthParameter))
    # Not by getattr, which wrappers pass on to what they wrap.
    members = ((x, x._parameters | x._modules) for x in found)
    return [(x, name) for x, own in members for name in PER_HEAD if isinstance(own.get(name), kind)]


def _is_new(config: Any) -> bool:
    """An adapter that is being loaded has the parameters that it was saved with."""
    loaders = *first_arguments("from_pretrained", "cls"), *first_arguments("load_adapter", "self")
    return not config.inference_mode and not loaders


def _adding(stock: Any, model: nn.Module, peft_config: Any, *args: Any, **kwargs: Any) -> None:
    from peft.utils import ModulesToSaveWrapper

    names = sorted({name for _, name in _held(model, (nn.Parameter, nn.Module))})
    listed = list(getattr(peft_config, "modules_to_save", None) or ())
    asked = {each.rpartition(".")[2] for each in listed}
    if names and _is_new(peft_config):
        excluded = getattr(peft_config, "exclude_modules", None) or ()
        added = [name for name in names if name not in asked and name not in excluded]
        peft_config.modules_to_save, asked = listed + added or None, asked.union(added)
    for holder, name in _held(model, nn.Parameter):
        if name in asked:
            setattr(holder, name, DepthParameter(name, holder._parameters.pop(name)))
    stock(model, peft_config, *args, **kwargs)
    for holder, name in _held(model, ModulesToSaveWrapper):  # as PEFT does for its own weights
        for weight in getattr(holder, name).modules_to_save.parameters():
            weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.float32))


def _unloading(stock: Any, *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    for holder, name in _held(model, DepthParameter):
        module = holder._modules.pop(name)
        setattr(holder, name, value := getattr(module, name))
        value.data = value.data.to(module.like.dtype)
    return model


@contextlib.contextmanager
def _disabling(stock: Any, model: Any) -> Iterator[None]:
    """For a learnt prompt, PEFT leaves the adapter's other modules on."""
    from peft.utils import ModulesToSaveWrapper

    held = _held(model, ModulesToSaveWrapper) if model.active_peft_config.is_prompt_learning else []
    with stock(model), contextlib.ExitStack() as stack:
        for wrapper in (getattr(*each) for each in held):
            stack.callback(wrapper.enable_adapters, not wrapper.disable_adapters)
            wrapper.enable_adapters(False)
        yield


def apply(model_type: str) -> None:
    if not is_peft_available():
        return
    from peft import peft_model
    from peft.tuners import mixed, tuners_utils
    from peft.utils import constants

    for caller in (peft_model, tuners_utils):
        wrap(caller, "set_additional_trainable_modules", _adding)
    for tuner in (tuners_utils.BaseTuner, mixed.MixedModel):
        wrap(tuner, "_unload_and_optionally_merge", _unloading)
    wrap(peft_model.PeftModel, "disable_adapter", _disabling)
    # Our own model gets Llama's default targets, where those are projections, whose names it has.
    for name, targets in vars(constants).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and isinstance(targets.get("llama"), list):
            if all(target.endswith("_proj") for target in targets["llama"]):
                targets.setdefault(model_type, targets["llama"])
