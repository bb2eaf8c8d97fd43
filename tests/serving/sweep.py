"""Serves a tiny model of every causal family that converts, and compares it with transformers.

It takes half an hour, so CI leaves it out: `./test_vllm.sh tests/serving/sweep.py -rs`.
"""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks import families
from moda_dispatch.hf import add_depth
from tests.hf.families import turned_up
from tests.serving.engines import PROMPTS, check, engine, generate

# Shorter than the prompts, so that a mask which vLLM does not know of shows.
NARROW = {"sliding_window": 5, "attention_chunk_size": 8, "window_size": 5}
# Weights that make attention matter, and scales that are 1 by default.
SHARP = {"initializer_range": 0.1, "logits_scaling": 3.0, "attention_multiplier": 0.3}


@pytest.mark.parametrize("family", sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {"moda"}))
def test_it_matches_or_raises(family, tmp_path):
    try:
        model = add_depth(families.tiny(family, **NARROW, **SHARP), input_ids=families.IDS)
    except Exception as error:
        pytest.skip(f"{family} does not convert: {error}")
    turned_up(model).save_pretrained(tmp_path)
    try:
        with engine(tmp_path, kv_cache_memory_bytes=2**25) as llm:
            results = generate(llm, [[x % 30 for x in prompt] for prompt in PROMPTS[:2]], tokens=3)
    except Exception as error:
        pytest.skip(f"{family} is not served: {' '.join(str(error).split())[:300]}")
    check(model, results)
