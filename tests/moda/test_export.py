"""Exported on the `torch` backend, a call is PyTorch's own operators."""

import pytest
import torch

from moda_backends.moda.pytorch import dense
from moda_dispatch import moda_attention
from tests.harness import Case, Expected, differentiate, operator_for, validated
from tests.moda.test_parity import CASES

SMALL = [name for name, x in CASES.items() if x.tq * (x.tk or x.tq) * x.heads < 100_000]


@pytest.mark.parametrize("name", SMALL)
def test_its_arithmetic_matches_the_reference(name):
    args = Case(**vars(CASES[name]) | {"dtype": torch.float64}).arguments()
    out, lse = (x[0] if "cu_seqlens_q" in args else x for x in dense.attend(validated(args)))
    Expected(args).check(differentiate((out, lse) if args["return_lse"] else out, args, out.dtype))


class Attending(torch.nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, tensors):
        return operator_for(tensors)(**tensors, **self.options, backend="torch")


def our_operators(program):
    return [x.target for x in program.graph.nodes if "moda_dispatch" in str(x.target)]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["gate, sinks, softcap", "key ranges", "packed, unused rows"])
def test_the_graph_has_no_operator_of_ours(name, strict):
    args = Case(**vars(CASES[name]) | {"dtype": torch.float32}).arguments()
    tensors = {name: args.pop(name).detach() for name in [*args] if torch.is_tensor(args[name])}
    program = torch.export.export(module := Attending(args), (tensors,), strict=strict)
    assert not our_operators(program)
    torch.testing.assert_close(program.module()(tensors), module(tensors))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="newer PyTorch has none")
def test_jit_trace_is_refused_by_name():
    q = torch.zeros(1, 3, 2, 16)
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace.*use torch\.export"):
        torch.jit.trace(lambda q: moda_attention(q, q, q), q)
