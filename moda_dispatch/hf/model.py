"""Llama's architecture and configuration, with `MoDABlock`s for layers."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, LlamaConfig, PreTrainedModel, initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding
from transformers.utils import can_return_tuple

from moda_dispatch import arguments
from moda_dispatch.hf import inputs
from moda_dispatch.nn import DepthStream, MoDABlock, MoDAttention, Rotation

# transformers is renaming this field. Our arguments take either name.
_CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


class MoDAConfig(LlamaConfig):
    """`LlamaConfig`, plus these options of `MoDABlock`."""

    model_type = "moda"
    base_model_tp_plan = None
    base_model_pp_plan = None

    qk_norm: bool = False
    ffn_slot: bool = False
    post_norm: bool = False
    rotate_depth: bool = True
    depth_bias: float | None = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if (kind := config_dict.get("model_type", cls.model_type)) != cls.model_type:
            raise ValueError(f"this is a {kind} model, not a MoDA one: convert it with from_llama")
        return super().from_dict(config_dict, **kwargs)


class MoDALayer(MoDABlock, GradientCheckpointingLayer):
    def __init__(self, config: MoDAConfig, index: int) -> None:
        super().__init__(
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim=config.head_dim,
            ffn=LlamaMLP(config),
            ffn_slot=config.ffn_slot and index < config.num_hidden_layers - 1,
            post_norm=config.post_norm,
            qk_norm=config.qk_norm,
            rotate_depth=config.rotate_depth,
            depth_bias=config.depth_bias,
            bias=config.attention_bias,
            eps=config.rms_norm_eps,
        )


class MoDAPreTrainedModel(PreTrainedModel):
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


class MoDAModel(MoDAPreTrainedModel):
    def __init__(self, config: MoDAConfig) -> None:
        super().__init__(config)
        if not isinstance(config, MoDAConfig):
            raise TypeError(
                f"config must be a MoDAConfig, got {type(config).__name__}; "
                "from_llama converts a Llama"
            )
        arguments.flag("ffn_slot", config.ffn_slot)
        if config.attention_dropout:
            raise ValueError(f"attention_dropout must be 0, got {config.attention_dropout}")
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(MoDALayer(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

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
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if inputs_embeds is None:
            arguments.tensor("input_ids", input_ids, ("B", "T"))
        else:
            arguments.tensor("inputs_embeds", inputs_embeds, ("B", "T", "dim"))
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states or False
        arguments.flag("output_hidden_states", output_hidden_states)
        if self.config.output_attentions if output_attentions is None else output_attentions:
            raise ValueError("output_attentions is not supported: see nn.record_depth_share")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        batch, tokens, _ = shape = x.shape
        cache = past_key_values if cache is None else cache
        training = self.training and torch.is_grad_enabled()
        checkpointed = training and self.gradient_checkpointing
        if checkpointed and cache is not None:
            raise ValueError("a cache cannot be used with gradient checkpointing")
        past = 0 if cache is None else int(cache.get_seq_length())

        inputs.refuse_unsupported(vars(self.config) | kwargs, position_ids)
        kv_start = offsets = None
        if attention_mask is not None:
            kv_start = inputs.left_padding(attention_mask, batch, past + tokens)
        if position_ids is None:
            position_ids = torch.arange(past, past + tokens, device=x.device)[None]
            position_ids = position_ids if kv_start is None else position_ids - kv_start[:, None]
        elif (offsets := inputs.packed_offsets(position_ids, attention_mask, batch)) is not None:
            if use_cache or cache is not None:
                raise ValueError("position_ids pack several sequences, which a cache cannot hold")
            kv_start = None
        if use_cache is None:
            use_cache = self.config.use_cache and not training and offsets is None
        if use_cache and cache is None and not checkpointed:
            cache = DynamicCache(config=self.config)
        # Llama lists each angle twice.
        angles = [part.chunk(2, -1)[0] for part in self.rotary_emb(x, position_ids)]
        if offsets is not None:
            x, *angles = (part.expand(batch, -1, -1).flatten(0, 1) for part in (x, *angles))

        options = {"rotation": Rotation(*angles), "cu_seqlens": offsets, "kv_start": kv_start}
        stream = DepthStream.empty(len(self.layers) * (1 + self.config.ffn_slot))
        states = []
        for index, layer in enumerate(self.layers[: self.config.num_hidden_layers]):
            if output_hidden_states:
                states.append(x.view(shape))
            layer_cache = None if cache is None else inputs.LayerCache(cache, index, past)
            x, stream = layer(x, stream, cache=layer_cache, **options)
        x = self.norm(x).view(shape)
        hidden_states = (*states, x) if output_hidden_states else None
        return BaseModelOutputWithPast(x, hidden_states=hidden_states, **{_CACHE: cache})


class MoDAForCausalLM(MoDAPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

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
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(body.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        rest = {"hidden_states": body.hidden_states, _CACHE: body.get(_CACHE)}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **rest)
