"""The manual's code runs, and its links lead somewhere."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from tests.hf.families import SIZES, is_before
from tests.ranks import on_ranks

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"


def run(name, folder=None):
    """Returns how many blocks ran. A traceback has the page's own line numbers."""
    text, names = PAGES[name].read_text(), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    with torch.compiler.set_stance("force_eager"):
        for block in blocks:
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(source, PAGES[name], "exec"), names)
    return len(blocks)


@pytest.mark.parametrize("name", [x for x in PAGES if "```python" in PAGES[x].read_text()])
@pytest.mark.usefixtures("private_registry")
def test_the_code_runs(name, tmp_path, monkeypatch):
    text = PAGES[name].read_text()
    if "import LoraConfig" in text:
        pytest.importorskip("peft")
    if "generate_batch(" in text and is_before("5.25"):
        pytest.skip("continuous batching needs transformers 5.25")
    if "mamba2_chunk_scan" in text:  # The page replaces it for good.
        module = transformers.models.mamba2.modeling_mamba2
        own = getattr(module, "mamba2_chunk_scan", None)
        monkeypatch.setattr(module, "mamba2_chunk_scan", own, raising=False)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    # A folder of that name comes before the hub.
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(PRETRAINED)
    words = Tokenizer(models.WordLevel({"word": 0}, "word"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(PRETRAINED)
    counts = on_ranks(2, partial(run, name), tmp_path) if "torchrun" in text else [run(name)]
    assert set(counts) == {text.count("```python")}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {"", *(re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings)}


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (file or name)
        assert target.is_file() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(\w+\.md)\)", PAGES["README.md"].read_text())
    assert {"README.md", *listed} == set(PAGES)
