"""What transformers has no hook for, done by wrapping its functions.

Each leaves alone whatever has no parameter of depth's.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel, trainer_pt_utils

from moda_dispatch.nn.attention import PER_HEAD


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `around(the original, ...)`."""
    stock = getattr(owner, name)
    wrapper: Any = functools.wraps(stock)(lambda *args, **kwargs: around(stock, *args, **kwargs))
    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def _refuse_dropped(model: nn.Module, keys: Iterable[str]) -> None:
    """transformers and PEFT would only warn, and go on with a different model."""
    for name in {key.rpartition(".")[2] for key in keys}.intersection(PER_HEAD):
        if all(getattr(module, name, None) is None for module in model.modules()):
            raise ValueError(
                f"these weights have a {name}, which this {type(model).__name__} lacks. Load a "
                "model with depth from its own folder, with an Auto class and no other config, and "
                "put its adapters on that."
            )


def _loading_files(stock: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    result = stock(model, *args, **kwargs)
    _refuse_dropped(model, result[0].unexpected_keys)
    return result


def _loading_state(stock: Any, model: nn.Module, state: Any, prefix: str, *args: Any) -> None:
    _refuse_dropped(model, (key for key in state if key.startswith(prefix)))
    stock(model, state, prefix, *args)


def _names_to_decay(stock: Any, *args: Any, **kwargs: Any) -> list[str]:
    """The `Trainer` spares a bias by its name, but does not know a gate."""
    return [name for name in stock(*args, **kwargs) if name != "depth_gate"]


def apply() -> None:
    wrap(PreTrainedModel, "_load_pretrained_model", _loading_files)
    wrap(PreTrainedModel, "_load_from_state_dict", _loading_state)
    wrap(trainer_pt_utils, "get_parameter_names", _names_to_decay)  # It calls itself for a child.
