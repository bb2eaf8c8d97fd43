"""An exported model runs with no import of ours."""

import subprocess
import sys

import pytest
import torch

from tests.hf.families import IDS, converted, rows
from tests.hf.test_masks import ours
from tests.moda.test_export import our_operators
from tests.models import assert_same

MASK = rows("001111111", "111111100")
LARGER = torch.cat([IDS, IDS.flip(1)])[:3, :7].cpu(), torch.cat([MASK, MASK])[1:, :7].cpu()
KINDS = {"ours": ours, **{x: lambda x=x: converted(x) for x in ("qwen3", "gemma2", "bert")}}


class Logits(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.model = KINDS[kind]().cpu()

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask, use_cache=False).logits


def exported(module):
    axes = {0: torch.export.Dim("B", max=64), 1: torch.export.Dim("T", min=5, max=64)}
    return torch.export.export(module, (IDS.cpu(), MASK.cpu()), dynamic_shapes=(axes, axes))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_any_batch_and_length(kind):
    program = exported(module := Logits(kind))
    assert not our_operators(program)
    assert_same(program.module()(*LARGER), module(*LARGER))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", "qwen3"])
def test_onnx_runtime(kind, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(exported(module := Logits(kind).eval()), f=tmp_path / "model.onnx")
    given = {name: x.numpy() for name, x in zip(("ids", "mask"), LARGER, strict=True)}
    (logits,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, given)
    assert_same(torch.from_numpy(logits), module(*LARGER))


STRANGER = """
import sys, torch, torch._inductor.codecache
torch.save(torch._inductor.aoti_load_package("model.pt2")(*torch.load("given.pt")), "logits.pt")
assert "moda_dispatch" not in sys.modules and "moda_backends" not in sys.modules
"""


@pytest.mark.slow
def test_aot_inductor(tmp_path):
    module = Logits("qwen3")
    with torch.no_grad():
        path = str(tmp_path / "model.pt2")
        torch._inductor.aoti_compile_and_package(exported(module), package_path=path)
    torch.save([x.contiguous() for x in LARGER], tmp_path / "given.pt")
    subprocess.run([sys.executable, "-c", STRANGER], check=True, cwd=tmp_path)
    assert_same(torch.load(tmp_path / "logits.pt"), module(*LARGER))


@pytest.mark.parametrize("kind", ["ours", "qwen3"])
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="newer PyTorch has none")
def test_jit_trace_is_refused_by_name(kind):
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(Logits(kind), LARGER)
