"""What sets each family's layers apart, and how its checkpoints name their weights."""

from typing import Any, Literal, NamedTuple

from vllm.model_executor.models.utils import WeightsMapper

from moda_dispatch import arguments
from moda_dispatch.nn.attention import PER_HEAD


class Design(NamedTuple):
    norm: Literal["before branch", "after branch", "after sum"] = "before branch"
    qk_norm: Literal["each head", "all heads"] | None = None
    ffn_slot: bool = False
    rotate_depth: bool = True
    per_head: tuple[str, ...] = ()  # the names of depth's parameters
    ffn_bias: bool = False


def design_of(config: Any) -> Design:
    has_bias = config.model_type != "moda" or config.depth_bias is not None
    names = ("depth_bias",) * has_bias + ("depth_gate",) * (config.depth_gate is not None)
    return _of_family(config)._replace(per_head=names)


def _of_family(config: Any) -> Design:
    if config.model_type == "qwen3":
        return Design(qk_norm="each head")
    if config.model_type == "olmo2":
        return Design("after branch", "all heads")
    if config.model_type == "llama":
        return Design(ffn_bias=config.mlp_bias)
    return Design(
        "after sum" if config.post_norm else "before branch",
        "each head" if config.qk_norm else None,
        config.ffn_slot,
        config.rotate_depth,
        ffn_bias=config.mlp_bias,
    )


def writers(config: Any) -> list[int]:
    """The layers whose slots a later one reads."""
    listed = arguments.slot_layers(config.slot_layers, config.num_hidden_layers)
    return [i for i in range(config.num_hidden_layers - 1) if listed is None or i in listed]


def window_of(config: Any, layer: int) -> int | None:
    slides = config.model_type == "qwen3" and config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if slides else None


def weight_names(config: Any) -> Any:
    """Our layers are named as in `MoDABlock`, with the projections stacked."""
    norms = ("input_layernorm", "post_attention_layernorm")
    if config.model_type == "olmo2":
        norms = ("post_attention_layernorm", "post_feedforward_layernorm")
    renamed = dict(zip(norms, ("attention_norm", "ffn_norm"), strict=True))
    renamed |= {".self_attn.": ".attention.", ".mlp.": ".ffn."}
    for name in PER_HEAD:  # Under PEFT each is inside a module of its own name, which TRL sends.
        renamed |= {f".{name}.{name}": f".{name}", f".{name}": f".attn.{name}"}
    stacked: dict[str, tuple[str, Any]] = {f".{x}_proj": (".qkv_proj", x) for x in "qkv"}
    stacked |= {".gate_proj": (".gate_up_proj", 0), ".up_proj": (".gate_up_proj", 1)}
    return WeightsMapper(orig_to_new_substr=renamed, orig_to_new_stacked=stacked)
