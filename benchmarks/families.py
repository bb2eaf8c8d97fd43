"""Tries `add_depth` on a tiny model of each of transformers' causal families. It needs no GPU.

Only a family's sizes are changed. Run it as `python -m benchmarks.families [FAMILY ...]`.
"""

import collections
import copy
import re
import sys
import tempfile
import warnings
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moda_dispatch.hf import add_depth

MOST_WEIGHTS, LAYERS, HEADS, HEAD_SIZE = 2e8, 4, 4, 16
_LAYERS = r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth|num_blocks"
_SIZES = {  # by the names that families give them
    r"hidden_size|n_embe?d|d_model|dim|embed_dim|emb_dim|out_hidden_size": HEADS * HEAD_SIZE,
    r"(linear_)?num_(attention_|key_|value_)?heads|n_heads?|(en|de)coder_attention_heads": HEADS,
    r"(global_|swa_|attention_|linear_key_|linear_value_)?head_dim|kv_channels": HEAD_SIZE,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|d_ff|dff": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts|attn_layer_period": 2,
    r"n_group|topk_group|attn_layer_offset": 1,
    r".*lora_rank|hidden_size_per_layer_input|mamba_d_state|state_size|rotary_dim": 8,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_head": 16, "mamba_head_dim": 16}
_MAMBA |= {"mamba_d_ssm": 128, "n_groups": 1, "mamba_chunk_size": 8, "chunk_size": 8}
# Sizes that some families' defaults leave for a checkpoint to give.
_UNSET = {"head_dim": HEAD_SIZE, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_UNSET |= {"n_routed_experts": 8, "n_shared_experts": 1}
# Where those rules leave a family's sizes at odds, or its layers with no attention.
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
}
IDS = torch.randint(3, 30, (2, 9), generator=torch.Generator().manual_seed(0))


def _shrunk(settings: dict[str, Any], keeps_head_size: bool) -> dict[str, Any]:
    """Keeps enough layers for two of each kind, where that takes few."""
    counts = [x for name, x in settings.items() if type(x) is int and re.fullmatch(_LAYERS, name)]
    kinds = settings.get("layer_types") or settings.get("layers_block_type") or []
    seconds = [[n for n, x in enumerate(kinds) if x == kind][:2][-1] for kind in set(kinds)]
    layers = min(max([LAYERS, *(n + 1 for n in seconds)]), 14)
    small = dict(settings)
    for name, x in settings.items():
        if name == "per_layer_config" and x:
            own = {n: each for n, each in x.items() if int(n) < layers}
            small[name] = {n: _shrunk(each, True) for n, each in own.items()}
        elif isinstance(x, dict):
            small[name] = _shrunk(x, keeps_head_size)
        elif isinstance(x, list) and (len(x) in counts or x is kinds) and len(x) > layers:
            small[name] = x[:layers]
        elif type(x) is not int or x <= 0 or (keeps_head_size and "head_dim" in name):
            continue
        elif re.fullmatch(_LAYERS, name):
            small[name] = min(x, layers)
        elif re.fullmatch(r".*num_(global_)?(key_value|kv)_heads|.*_head_kv", name):
            small[name] = HEADS if x == settings.get("num_attention_heads") else min(x, 2)
        elif name == "num_kv_shared_layers":
            small[name] = 2
        else:
            limits = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
            small[name] = min(x, next(limits, _MAMBA.get(name, x)))
    return small | {x: size for x, size in _UNSET.items() if settings.get(x, 0) is None}


def tiny(family: str, **changes: float) -> Any:
    """Takes those `changes` that its config has. Raises if no shrunken stock model runs."""
    default, errors = AutoConfig.for_model(family), []
    for keeps_head_size in (False, True):
        try:
            settings = _shrunk(default.to_dict(), keeps_head_size) | _OWN.get(family, {})
            settings |= {name: x for name, x in changes.items() if settings.get(name)}
            config = type(default).from_dict(settings)
            config.is_decoder = True  # which BERT's relatives need, to be causal
            with torch.device("meta"):
                weights = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
            if weights > MOST_WEIGHTS:
                raise ValueError(f"it still has {weights:,} weights")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            model(IDS, use_cache=False)
            return model
        except Exception as error:  # A family's own checks raise anything.
            errors.append(error)
    raise errors[0]


def _generated(model: Any, use_cache: bool) -> Any:
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(IDS, min_new_tokens=3, max_new_tokens=3, use_cache=use_cache, **options)
    return torch.stack(output.logits)


def _generates_alike(model: Any) -> bool:
    return torch.allclose(_generated(model, True), _generated(model, False), atol=2e-3)


def check(model: Any, stock_generates: bool) -> None:
    """With depth turned up, it must train, generate from a cache, and load as it was saved."""
    gates = [x for name, x in model.named_parameters() if name.endswith("depth_gate")]
    for gate in gates:
        gate.detach().fill_(0.5)
    model.train()(IDS).logits.square().mean().backward()
    if len(gates) > 1 and not any(gate.grad is not None and gate.grad.any() for gate in gates):
        raise RuntimeError("no gate has a gradient")
    if stock_generates and not _generates_alike(model.eval()):
        raise RuntimeError("it generates other logits from a cache")
    with tempfile.TemporaryDirectory() as folder:
        model.eval().save_pretrained(folder)
        both = model, type(model).from_pretrained(folder)
        torch.testing.assert_close(*(x(IDS, use_cache=False).logits for x in both))


def outcome(family: str) -> tuple[str, object]:
    try:
        model = tiny(family)
    except Exception as error:
        return "not tried", error
    try:
        stock_generates = _generates_alike(model)
    except Exception:
        stock_generates = False
    try:
        add_depth(model, input_ids=IDS)
    except ValueError as error:
        return "refused", error
    except Exception as error:
        return "FAULT", repr(error)
    try:
        check(model, stock_generates)
    except Exception as error:
        return "FAULT", repr(error)
    return "converts", ""


def main() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for family in sys.argv[1:] or [x for x in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if x != "moda"]:
        kind, reason = outcome(family)
        counts[kind] += 1
        print(f"{family}: {kind}", " ".join(str(reason).split())[:200], flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    sys.exit(bool(counts["FAULT"]))


if __name__ == "__main__":
    main()
