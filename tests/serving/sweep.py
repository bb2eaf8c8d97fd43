"""Serves a tiny model of every causal family that converts, and compares it with transformers.

It takes an hour, so CI leaves it out: `./test_vllm.sh tests/serving/sweep.py -rs`.
"""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks import families
from moda_dispatch.hf import add_depth
from tests.hf.families import turned_up
from tests.serving.engines import PROMPTS, check, engine, generate

# Shorter than the prompts, so that a mask which vLLM does not know of shows.
NARROW = {"sliding_window": 5, "attention_chunk_size": 8, "window_size": 5}


@pytest.mark.parametrize("family", sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {"moda"}))
def test_it_matches_or_does_not_start(family, tmp_path):
    try:
        model = add_depth(families.tiny(family, **NARROW), input_ids=families.IDS)
    except Exception as error:
        pytest.skip(f"{family} does not convert: {error}")
    turned_up(model).save_pretrained(tmp_path)
    started = False
    try:
        with engine(tmp_path) as llm:
            started = True
            results = generate(llm, [[x % 30 for x in prompt] for prompt in PROMPTS[:2]], tokens=3)
    except Exception as error:
        if started:
            raise
        pytest.skip(f"{family} does not start: {error!r}")
    check(model, results)
