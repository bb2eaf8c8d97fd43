"""Makes a forward and a backward pass into one differentiable `torch.library` operator."""

import functools
import importlib
import itertools
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from moda_backends.core import autocast, private

Differentiable = Annotated[Tensor, "differentiable"]  # marks a field that gets a gradient
Grads = dict[str, Tensor]  # by field
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_SCHEMA_TYPES[Differentiable] = "Tensor"
_PLAIN_TYPES = frozenset({torch.nn.Parameter, type(None), *_SCHEMA_TYPES})


class Backprop(NamedTuple):
    """What a backward gets besides the forward's arguments."""

    results: Sequence[Tensor]  # the `kept_results`
    dresults: Sequence[Any]  # None for a result that was not used, except the first
    wanted: Sequence[str]  # the fields that need a gradient


def is_plain(values: Sequence[Any]) -> bool:
    """Whether there is no tensor subclass or `torch.func` transform about."""
    return _PLAIN_TYPES.issuperset(map(type, values)) and not private.in_func_transform()


def is_eager(values: Sequence[Any]) -> bool:
    """Whether no compiler, tracer or tensor subclass needs to see the call as one operator.

    Then it skips `torch.library`'s wrappers, which cost the host more than the launches do.
    """
    if torch.compiler.is_compiling() or values[0].is_meta:
        return False
    if private.in_func_transform():
        raise NotImplementedError("moda_dispatch does not support torch.func transforms")
    if private.dispatch_modes() or not _PLAIN_TYPES.issuperset(map(type, values)):
        return False
    return not any([_is_lazy(x) for x in values if type(x) is Tensor])  # noqa: C419 (It is faster.)


def _is_lazy(x: Tensor) -> bool:
    """Until the dispatcher resolves them, a lazily negated view's memory has the wrong sign, and
    autograd's lazy zeros have no memory.
    """
    return x.is_neg() or (not x.data_ptr() and x.numel() > 0 and not x.is_meta)


def is_differentiated() -> bool:
    """Whether a call needs its autograd function, which is also what refuses forward mode."""
    return torch.is_grad_enabled() or private.in_dual_level()


def _resolved(x: Any) -> Any:
    """The dispatcher does this for every argument but a list of optional tensors."""
    return x.clone() if type(x) is Tensor and _is_lazy(x) else x


def _no_second_derivative(*_: Any) -> None:
    raise RuntimeError("moda_dispatch has no autograd formula for a second derivative")


def run_on(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    """Kernels launch on the current GPU, and autocast would narrow their float32 arithmetic."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run_on(device, function, *args)
    if autocast.dtype(device) is None:
        return function(*args)
    with autocast.off(device):
        return function(*args)


class Operator:
    """Registers `moda_dispatch::{name}` and `{name}_backward`. Call it with its `records`.

    A record is a NamedTuple. Their fields, in order, are the operator's arguments, and their
    annotations give the schema, the tensors to save and the gradients. The last record's first
    field is a tensor on the device to run on. Subclasses define the first three methods.
    """

    records: tuple[Any, ...]
    kept_results = slice(0)
    tags: tuple[torch.Tag, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        """From the records, fresh tensors."""
        raise NotImplementedError

    def empty_results(self, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        """From the records, tensors with the shapes and strides of `forward`'s."""
        raise NotImplementedError

    def backward(self, *args: Any, **kwargs: Any) -> Grads:
        """From a `Backprop` and the records, fresh gradients for at least the wanted fields."""
        raise NotImplementedError

    def empty_grads(self, *args: Any, **kwargs: Any) -> Grads:
        """What `empty_results` is to `forward`. By default, contiguous and shaped as the fields."""
        backprop, *records = args
        fields = dict(zip(self._places, itertools.chain(*records), strict=True))
        return {name: fields[name].new_empty(fields[name].shape) for name in backprop.wanted}

    def flops(self, *args: Any, **kwargs: Any) -> int:
        """From a `Backprop`, or None for the forward, and the records: the matrix arithmetic."""
        return 0

    def _teach_flop_counters(self) -> None:
        """`register_flop_formula` at import would import Triton too."""
        if torch.compiler.is_compiling():
            return
        for formulas in private.flop_formulas():
            formulas.setdefault(
                self._forward_op.overloadpacket,
                lambda *values, out_val: self.flops(None, *self._grouped(values)),
            )
            formulas.setdefault(
                self._backward_op.overloadpacket,
                lambda results, dresults, wanted, *values, out_val: self.flops(
                    Backprop(results, dresults, wanted.split()), *self._grouped(values)
                ),
            )

    def keep(self, *args: Any, **kwargs: Any) -> Sequence[Any]:
        """From autograd's ctx and the records, those to save. A tensor may be dropped, as None."""
        return args[1:]

    def differentiate(self, *args: Any, **kwargs: Any) -> Grads:
        """From ctx, a `Backprop` and the records, runs `backward`. A compiler traces this part."""
        _, backprop, *records = args
        results, dresults, wanted = backprop
        values = (*dresults, *results, *itertools.chain(*records))
        # Under create_graph it goes through the operator, whose own backward raises.
        if is_eager(values) and not torch.is_grad_enabled():
            grads: Grads = run_on(dresults[0].device, self.backward, backprop, *records)
            return grads
        fields = values[-len(self._places) :]
        self._teach_flop_counters()
        listed = self._backward_op(list(results), list(dresults), " ".join(wanted), *fields)
        return dict(zip(wanted, listed, strict=True))

    def __call__(self, *records: Any) -> Any:
        values = [value for record in records for value in record]
        if not is_eager(values):
            self._teach_flop_counters()
            return self._forward_op(*values)
        return self._apply(*values) if is_differentiated() else self._run(records)

    def __init__(self, name: str) -> None:
        hints = {x: hint for each in self.records for x, hint in each.__annotations__.items()}
        # An annotation is a type, or a union of one with None.
        kinds = {
            x: hint if hint in _SCHEMA_TYPES else typing.get_args(hint)[0]
            for x, hint in hints.items()
        }
        self._places = {x: place for place, x in enumerate(kinds)}
        self._differentiable = [(x, self._places[x]) for x in kinds if kinds[x] == Differentiable]
        self._tensors = [self._places[x] for x in kinds if _SCHEMA_TYPES[kinds[x]] == "Tensor"]
        ends = itertools.accumulate((len(each._fields) for each in self.records), initial=0)
        self._spans = [*zip(self.records, itertools.pairwise(ends), strict=True)]

        def register(name: str, schema: str, run: Any, fake: Any) -> Any:
            # `custom_op` would wrap every run in checks that cost as much as a launch.
            path, tags = f"moda_dispatch::{name}", (torch.Tag.pt2_compliant_tag, *self.tags)
            torch.library.define(path, f"({schema}) -> Tensor[]", tags=tags)
            torch.library.impl(path, "default", run)
            torch.library.register_fake(path, fake)
            return getattr(torch.ops.moda_dispatch, name).default

        def listed(backward: Any, results: Any, dresults: Any, wanted: str, *values: Any) -> Any:
            backprop = Backprop(results, [*map(_resolved, dresults)], wanted.split())
            grads = run_on(dresults[0].device, backward, backprop, *self._grouped(values))
            return [grads[x] for x in backprop.wanted]

        schema = {x: _SCHEMA_TYPES[kinds[x]] + "?" * (kinds[x] != hints[x]) for x in kinds}
        self._forward_op = register(
            name,
            ", ".join(f"{kind} {x}" for x, kind in schema.items()),
            lambda *values: list(self._run(self._grouped(values))),
            lambda *values: list(self.empty_results(*self._grouped(values))),
        )
        self._backward_op = register(
            f"{name}_backward",
            "Tensor[] results, Tensor?[] dresults, str wanted, "
            + ", ".join(f"{kind}{'?' * (kind == 'Tensor')} {x}" for x, kind in schema.items()),
            functools.partial(listed, self.backward),
            lambda *args: listed(self.empty_grads, *args),
        )
        torch.library.register_autograd(self._backward_op, _no_second_derivative)
        torch.library.register_autograd(
            self._forward_op,
            lambda ctx, dresults: self._gradients(ctx, *dresults),
            setup_context=lambda ctx, inputs, output: self._save(
                ctx, self._grouped(inputs), output, eager=False
            ),
        )
        # Compiled autograd takes a function for the backward, but not a method.
        passes = {"forward": self._run_and_save, "backward": lambda *args: self._gradients(*args)}
        self._apply = private.bare_apply(type(name, (torch.autograd.Function,), passes))

    def _grouped(self, values: Sequence[Any]) -> list[Any]:
        return [record._make(values[start:stop]) for record, (start, stop) in self._spans]

    def _run(self, records: Sequence[Any]) -> Any:
        return run_on(records[-1][0].device, self.forward, *records)

    def _run_and_save(self, ctx: Any, *values: Any) -> tuple[Tensor, ...]:
        results = self._run(records := self._grouped(values))
        self._save(ctx, records, results, eager=True)
        return tuple(results)

    def _save(self, ctx: Any, records: Any, results: Sequence[Tensor], eager: bool) -> None:
        ctx.eager, ctx.first = eager, (results[0].shape, results[0].dtype, results[0].device)
        ctx.options = values = [*itertools.chain(*self.keep(ctx, *records))]
        ctx.save_for_backward(*[values[x] for x in self._tensors], *results[self.kept_results])
        for place in self._tensors:
            values[place] = None
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: Any, dfirst: Tensor | None, *more: Tensor | None) -> tuple[Any, ...]:
        saved, values, needed = ctx.saved_tensors, ctx.options.copy(), ctx.needs_input_grad
        for place, tensor in zip(self._tensors, saved, strict=False):
            values[place] = tensor
        if dfirst is None:
            shape, dtype, device = ctx.first
            dfirst = torch.zeros(shape, dtype=dtype, device=device)
        wanted = [name for name, place in self._differentiable if needed[place]]
        backprop = Backprop(saved[len(self._tensors) :], (dfirst, *more), wanted)
        grads = self.differentiate(ctx, backprop, *self._grouped(values))
        gradients: list[Tensor | None] = [None] * len(values)
        for name in wanted:
            gradients[self._places[name]] = grads[name]
        return tuple(gradients)


class InModule(Operator):
    """An operator on one record, whose passes are a module's `forward(call)` and
    `backward(call, *dresults)`. The module is imported at the first call, as it may need Triton.
    """

    def __init__(self, name: str, record: Any, module: str) -> None:
        self.records = (record,)
        self._module = functools.cache(lambda: importlib.import_module(module))
        super().__init__(name)

    def forward(self, call: Any) -> Any:
        return self._module().forward(call)

    def empty_results(self, call: Any) -> Any:
        return call.empty_results()

    def flops(self, backprop: Backprop | None, call: Any) -> int:
        return int(call.flops(backprop is not None))

    def backward(self, backprop: Backprop, call: Any) -> Any:
        return self._module().backward(call, *backprop.dresults)
