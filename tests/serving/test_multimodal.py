"""Models with several towers, whose language model has depth."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm import SamplingParams

from moda_dispatch.hf import add_depth
from tests.hf.families import turned_up
from tests.hf.test_multimodal import IMAGE, START, stock
from tests.serving.engines import PROMPTS, check, engine, generate


def _tokenizer(**special):
    words = {f"w{n}": n for n in range(START - 1)}
    words |= {"<end>": START - 1, "<start>": START, "<image>": IMAGE}
    splitter = Tokenizer(models.WordLevel(words, "w0"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special["image_token"] = "<image>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="w0", bos_token="w1", extra_special_tokens=special
    )


def _llava():
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    sizes = {"patch_size": 4, "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(
        images, _tokenizer(), vision_feature_select_strategy="default", **sizes
    )


def _gemma3():
    images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
    tokenizer = _tokenizer(boi_token="<start>", eoi_token="<end>")
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


def saved(folder, family, processor):
    model = turned_up(add_depth(stock(family)))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


@torch.no_grad()
def test_a_prompt_with_an_image(tmp_path):
    model = saved(tmp_path, "llava", processor := _llava())
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8, 3), dtype=np.uint8))
    prompt = {"prompt": "w5 w6 <image> w7", "multi_modal_data": {"image": image}}
    sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    with engine(tmp_path, skip_tokenizer_init=False) as llm:
        (result,) = llm.generate(prompt, sampling, use_tqdm=False)
    pixels = processor(text=prompt["prompt"], images=image, return_tensors="pt").pixel_values
    check(lambda ids: model(ids, pixel_values=pixels.to(ids.device)), [result])


def test_where_image_tokens_attend_both_ways_only_text_is_served(tmp_path):
    model = saved(tmp_path, "gemma3", _gemma3())
    with pytest.raises(ValueError, match="both ways"), engine(tmp_path, skip_tokenizer_init=False):
        pass
    with engine(tmp_path, skip_tokenizer_init=False, language_model_only=True) as llm:
        check(model, generate(llm, [[x % START for x in PROMPTS[0]]]))
