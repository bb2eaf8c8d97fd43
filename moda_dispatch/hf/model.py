"""Llama's architecture and configuration, with `MoDABlock`s for layers."""

import copy
import json
import numbers
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, LlamaConfig, PreTrainedModel, initialization
from transformers.modeling_layers import (
    GenericForSequenceClassification,
    GradientCheckpointingLayer,
)
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import (
    LlamaForCausalLM,
    LlamaMLP,
    LlamaRotaryEmbedding,
)
from transformers.utils import can_return_tuple

from moda_dispatch import arguments, dispatch
from moda_dispatch.hf import batching, inputs, masks, steps
from moda_dispatch.hf.common import CommonToModels, OurAttention, RemoteCode, start_gate
from moda_dispatch.hf.inputs import CACHE
from moda_dispatch.nn import MoDABlock, MoDAttention, Rotation
from moda_dispatch.nn.block import detach_zero_rows
from moda_dispatch.nn.stream import checked_slot_bits

# The dynamic kinds of RoPE store the frequencies for a call's length, and then read them back.
_ROTATING = threading.Lock()
# Llama's class opens a config of any type, and would leave every layer random. It stops at these
# `layer_types`, which only the saved file has, and prints them.
_WARNING = ["MoDA: import moda_dispatch.hf and load this model with an Auto class"]


class MoDAConfig(OurAttention, RemoteCode, LlamaConfig):
    """`LlamaConfig`, plus these options of `MoDABlock` and `DepthStream.empty`.

    `slot_layers` lists the layers that write slots; None is all of them. Every layer reads.
    """

    model_type = "moda"
    # The layers themselves see to depth's parameters, the QK norms and slot_proj, which stay whole.
    base_model_tp_plan: ClassVar = {
        **{f"layers.*.attention.{x}_proj": "colwise" for x in "qkv"},
        **{f"layers.*.ffn.{x}_proj": "colwise" for x in ("gate", "up")},
        **{f"layers.*.{x}_proj": "rowwise" for x in ("attention.o", "ffn.down")},
    }
    base_model_pp_plan = None
    auto_map: ClassVar = {"AutoConfig": f"{RemoteCode.MODULE}.MoDAConfig"}

    qk_norm: bool = False
    ffn_slot: bool = False
    post_norm: bool = False
    rotate_depth: bool = True
    depth_bias: float | None = None
    depth_gate: float | None = None
    slot_bits: int | None = None
    slot_layers: Any = None

    def __post_init__(self, **kwargs: Any) -> None:
        if kwargs.get("layer_types") == _WARNING:
            del kwargs["layer_types"]
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if (kind := config_dict.get("model_type", cls.model_type)) != cls.model_type:
            raise ValueError(f"this is a {kind} model, not a MoDA one: convert it with from_llama")
        return super().from_dict(config_dict, **kwargs)

    def to_json_string(self, use_diff: bool = True) -> str:
        settings = json.loads(super().to_json_string(use_diff)) | {"layer_types": _WARNING}
        return json.dumps(settings, indent=2, sort_keys=True) + "\n"


class MoDALayer(MoDABlock, GradientCheckpointingLayer):
    def __init__(self, config: MoDAConfig, index: int) -> None:
        super().__init__(
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim=config.head_dim,
            ffn=LlamaMLP(config),
            ffn_slot=config.ffn_slot and index < config.num_hidden_layers - 1,
            slot=config.slot_layers is None or index in config.slot_layers,
            post_norm=config.post_norm,
            qk_norm=config.qk_norm,
            rotate_depth=config.rotate_depth,
            depth_bias=config.depth_bias,
            depth_gate=config.depth_gate,
            dropout=config.attention_dropout or 0.0,
            bias=config.attention_bias,
            eps=config.rms_norm_eps,
        )

    _guards_padding = False  # `MoDAModel` stops padding's gradient, since it knows the pad token.


class MoDAPreTrainedModel(CommonToModels, PreTrainedModel):
    config_class = MoDAConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True  # Scripts ask for it by habit. MODA_BACKEND is what chooses.
    _no_split_modules: ClassVar = ["MoDALayer"]

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # These leave alone whatever a checkpoint has already filled.
        super()._init_weights(module)
        if isinstance(module, nn.RMSNorm):
            initialization.ones_(module.weight)
        if isinstance(module, MoDAttention) and module.depth_bias is not None:
            initialization.constant_(module.depth_bias, self.config.depth_bias)
        if isinstance(module, MoDAttention) and self.config.depth_gate is not None:
            start_gate(module.get_parameter("depth_gate"), self.config.depth_gate)


class MoDAModel(MoDAPreTrainedModel):
    _moda_slot_layers: list[int] | None = None

    def __init__(self, config: MoDAConfig) -> None:
        super().__init__(config)
        if not isinstance(config, MoDAConfig):
            raise TypeError(
                f"config must be a MoDAConfig, got {type(config).__name__}; "
                "from_llama converts a Llama"
            )
        # As Python's own types, since a config that holds NumPy's cannot be saved.
        for name in ("qk_norm", "ffn_slot", "post_norm", "rotate_depth"):
            setattr(config, name, arguments.flag(name, getattr(config, name)))
        if config.depth_bias is not None:
            config.depth_bias = arguments.bias("depth_bias", config.depth_bias)
        if config.depth_gate is not None:
            config.depth_gate = arguments.finite("depth_gate", config.depth_gate)
        config.slot_bits = checked_slot_bits(config.slot_bits)
        config.slot_layers = arguments.slot_layers(config.slot_layers, config.num_hidden_layers)
        self._moda_slot_layers = copy.copy(config.slot_layers)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(MoDALayer(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    def _describe_layers(self) -> None:
        """Makes the config build the layers that there are now."""
        config, layers = self.config, list[Any](self.layers[: self.config.num_hidden_layers])
        for index, layer in enumerate(layers[:-1]):
            if config.ffn_slot and layer.attention.slot and layer.slot_proj is None:
                raise ValueError(
                    f"layer {index} was the last, so it has no slot_proj, and would be given a "
                    "random one when it is loaded. Add layers before the last one."
                )
        if config.slot_layers is not None:
            config.slot_layers = [n for n, layer in enumerate(layers) if layer.attention.slot]
            self._moda_slot_layers = copy.copy(config.slot_layers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every cast and move comes through here. RoPE's frequencies move, but keep their dtype.

        Positions multiply their rounding errors, so 16 bits would scramble distant tokens' angles.
        """
        exact = dict(self.rotary_emb.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, before in exact.items():
            if (after := getattr(self.rotary_emb, name)).dtype != before.dtype:
                setattr(self.rotary_emb, name, before.to(after.device))
        return self

    def _angles(self, x: Tensor, position_ids: Tensor) -> list[Tensor]:
        with nullcontext() if torch.compiler.is_compiling() else _ROTATING:
            # From integer positions, dynamic RoPE would work out its base in the default dtype.
            parts = self.rotary_emb(x, torch.atleast_2d(position_ids).float())
        return [part.chunk(2, -1)[0] for part in parts]  # Llama lists each angle twice.

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        output_hidden_states: bool | int | list[int] | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        dispatch.refuse_jit_trace()
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if inputs_embeds is None:
            arguments.tensor("input_ids", input_ids, ("B", "T"))
        else:
            arguments.tensor("inputs_embeds", inputs_embeds, ("B", "T", "dim"))
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        layers: Any = self.layers[: self.config.num_hidden_layers]
        chosen = inputs.chosen_states(output_hidden_states, len(layers) + 1)
        inputs.refuse_attention_weights(self.config, output_attentions)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        batch, tokens, _ = shape = x.shape
        cache = past_key_values if cache is None else cache
        training = self.training and torch.is_grad_enabled()
        checkpointed = training and self.gradient_checkpointing
        if checkpointed and cache is not None:
            raise ValueError("a cache cannot be used with gradient checkpointing")
        inputs.require_slot_layers_as_built(self)
        steps.begin(cache, len(layers))
        past, end = inputs.cached_tokens(cache), None
        inputs.refuse_overflow(cache, past + tokens)
        if isinstance(past, Tensor):
            end = (past.to(x.device) + tokens).expand(batch).contiguous()

        inputs.refuse_unsupported({**vars(self.config), **kwargs})  # PyTorch 2.16 cannot compile |.
        masks.refuse_packed(cache)
        real, visible = None, masks.Visible()
        if attention_mask is not None:
            real = masks.real_tokens(attention_mask).to(x.device)
            visible = masks.padded(inputs.fitted(real, batch, past + tokens, cache))
            real = real if end is not None else visible.key_mask
        refusal = masks.CACHE_CANNOT_PACK if use_cache or cache is not None else None
        packing = masks.Visible()
        if not batching.is_paged(cache):
            offsets = kwargs.get("cu_seq_lens_q")
            packing = masks.packed(position_ids, real, offsets, batch, refusal)
        if position_ids is None:
            position_ids = (torch.arange(tokens, device=x.device) + past)[None]
            if visible.kv_start is not None:
                position_ids = position_ids - visible.kv_start[:, None]
        visible = visible._replace(first_key=packing.first_key, cu_seqlens=packing.cu_seqlens)
        first: Any = self.layers[0]
        visible = masks.for_backend(visible, first.attention.backend)
        offsets = visible.cu_seqlens
        if use_cache is None:
            use_cache = self.config.use_cache and not training and offsets is None
        if use_cache and cache is None and not checkpointed:
            masks.note_packing(cache := DynamicCache(config=self.config), visible)
        angles, padding = self._angles(x, position_ids), None
        if torch.is_grad_enabled():
            pad_id = getattr(self.embed_tokens, "padding_idx", self.config.pad_token_id)
            padding = inputs.padding_rows(
                input_ids, pad_id, None if real is None else real[:, real.shape[1] - tokens :]
            )
        if offsets is not None:
            x, *angles = (part.expand(batch, -1, -1).flatten(0, 1) for part in (x, *angles))

        options = dict(zip(masks.Visible._fields, visible, strict=True), rotation=Rotation(*angles))
        capacity = sum(layer.attention.slot for layer in layers) * (1 + self.config.ffn_slot)
        stream = inputs.new_stream(capacity, self.config.slot_bits, cache)
        states: list[Tensor | None] = []
        for index, layer in enumerate(layers):
            state = None
            if chosen is not None and chosen[index]:
                state = x if offsets is None else x.view(shape)
                # The layer must read the tensor that is returned, or no gradient would reach it.
                x = state if offsets is None else state.flatten(0, 1)
            states.append(state)
            layer_cache = inputs.layer_cache(cache, index, past, end, kwargs)
            x, stream = inputs.with_stream(layer, layer(x, stream, cache=layer_cache, **options))
            if padding is not None:
                x = detach_zero_rows(x, padding if offsets is None else padding.flatten())
        if (ends_normed := kwargs.get("tie_last_hidden_states")) is None:
            ends_normed = getattr(self.config, "tie_last_hidden_states", None)
        unnormed = x.view(shape)
        x, hidden_states = self.norm(unnormed), None
        if chosen is not None:
            last = x if ends_normed is None or ends_normed else unnormed
            hidden_states = (*states, last if chosen[-1] else None)
        steps.end(cache)
        return BaseModelOutputWithPast(x, hidden_states=hidden_states, **{CACHE: cache})


class MoDAForCausalLM(MoDAPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = LlamaForCausalLM._tp_plan

    def __init__(self, config: MoDAConfig) -> None:
        super().__init__(config)
        self.model = MoDAModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Any = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        given = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds)
        body = self.model(*given, use_cache, cache, return_dict=True, **kwargs)
        is_count = isinstance(logits_to_keep, (int, numbers.Integral))
        kept = slice(-int(logits_to_keep), None) if is_count else logits_to_keep
        logits = self.lm_head(body.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        rest = {"hidden_states": body.hidden_states, CACHE: body.get(CACHE)}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **rest)


class MoDAForSequenceClassification(GenericForSequenceClassification, MoDAPreTrainedModel):
    """Scores each sequence by its last token that is not padding, as Llama's does."""
