"""Carries a `Gradient` through autograd and compiled graphs, which take only tensors.

Between operators it travels as a `LazyGradient`, which turns dense for anyone else who uses it.
Inside a compiled graph it hangs on a *token*, a tensor like a handle. Tracing sees tokens only
inside a `LazyGradient`, so any other use of one is compiled as a use of the dense gradient.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moda_backends.core import private, wiring
from moda_backends.stream import store
from moda_backends.stream.gradient import Gradient

_UNSEEN = (
    "a compiled graph changed a DepthStream on its way out, as a slice or a hook would. Return "
    "the stream from the compiled function just as the layer returned it."
)
# What autograd's Python asks of a gradient that it only passes on.
_METADATA = {getattr(Tensor, x).__get__ for x in ("shape", "dtype", "device", "is_nested")}
_METADATA |= {Tensor.size, Tensor.numel, Tensor.dim, Tensor.is_complex}


@dataclass
class _Cell:
    value: Gradient | Tensor  # a token, until it is `revealed`
    revealed: bool = False


@dataclass
class _Loan:
    """A gradient on its way into a compiled graph."""

    gradient: Gradient | None  # None once it has arrived


class LazyGradient(Tensor):
    cell: _Cell

    def __new__(cls, value: "Gradient | Tensor | _Cell") -> "LazyGradient":
        cell = value if isinstance(value, _Cell) else _Cell(value)
        like = cell.value
        self: LazyGradient = private.wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        self.cell = cell
        return self

    def revealed(self) -> Tensor:
        cell = self.cell
        if isinstance(cell.value, Gradient):
            cell.value = wiring.run_on(cell.value.device, cell.value.dense)
        elif not cell.revealed:
            cell.value = _densify(cell.value)
        cell.revealed = True
        return cell.value  # type: ignore[return-value]

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with private.as_plain_tensors():
                return func(*args, **(kwargs or {}))
        args, kwargs = private.tree_map_only(cls, cls.revealed, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Autograd's own uses. It detaches or clones what a reentrant checkpoint passes on."""
        if func is torch.ops.aten.detach.default:
            return cls(args[0].cell)
        if func is torch.ops.aten.clone.default and not args[0].cell.revealed:
            return cls(args[0].cell.value)

        def plain(x: Tensor) -> Tensor:
            if isinstance(x, cls):
                return x.revealed()
            # A sum of branches, one of which may come into the graph on loan.
            return _densify(x) if func in _SUMS and private.is_graph_input(x) else x

        args, kwargs = private.tree_map_only(Tensor, plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __coerce_same_metadata_as_tangent__(self, _: Any, kind: Any = None) -> Tensor | None:
        """How a compiled backward asks for the plain tensor that it was traced with."""
        if kind is not Tensor:
            return None
        node = private.current_node()
        return self.revealed() if self.cell.revealed or node is None else _lend(opened(self), node)


_SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


def _lend(gradient: Gradient, node: Any) -> Tensor:
    """A contiguous tensor, as the graph requires, whose contents nobody should look at.

    It lies over memory that is there anyway, if any is large enough. A graph never writes to the
    gradients that it is given. If it read this one instead of passing it on, we raise.
    """
    size = math.prod(gradient.shape) * gradient.dtype.itemsize
    like: Any = {"dtype": gradient.dtype, "device": gradient.device}
    for other in (gradient.base, gradient.memory()):
        if other is not None and other.untyped_storage().nbytes() >= size > 0:
            carrier = torch.empty(0, **like).set_(other.untyped_storage()[:size])
            carrier = carrier.view(gradient.shape)
            break
    else:
        carrier = torch.empty(gradient.shape, **like)
    loan = _Loan(gradient)

    def check(_: Any) -> None:
        if loan.gradient is not None:
            raise RuntimeError(_UNSEEN)

    _once_after(node, check)
    return store.hang(loan, carrier)


def _once_after(node: Any, function: Any) -> None:
    """Calls `function` on the results of the running autograd node, to replace them."""
    backward = private.backward_id()

    def hook(results: Any, _: Any) -> Any:
        handle.remove()
        return function(results) if private.backward_id() == backward else None

    handle = node.register_hook(hook)


def opened(tensor: Tensor) -> Gradient:
    """The gradient that a real tensor of any kind stands for."""
    if isinstance(tensor, LazyGradient):
        value = tensor.cell.value
        return value if isinstance(value, Gradient) else opened(value)
    state = store.hung_on(tensor)
    if isinstance(state, _Loan) and state.gradient is not None:
        store.hang(gradient := state.gradient, tensor)
        state.gradient = None
        return gradient
    return state if isinstance(state, Gradient) else Gradient.borrowing(tensor)


def _token(gradient: Gradient) -> Tensor:
    nan = torch.full((), math.nan, dtype=gradient.dtype, device=gradient.device)
    return store.hang(gradient, nan.as_strided_(gradient.shape, store.ONE_PLACE))


def _wrap_tokens(results: Any) -> Any:
    def wrapped(x: Any) -> Any:
        state = store.hung_on(x) if type(x) is Tensor and x.ndim == 6 else None
        return LazyGradient(state) if isinstance(state, Gradient) else x

    return tuple(map(wrapped, results))


def token_for(gradient: Gradient) -> Tensor:
    """What an operator returns. It becomes a `LazyGradient` when it leaves its graph."""
    if private.in_compiled_autograd():  # which leaves no edge between graphs to do that at
        return gradient.dense()
    if (node := private.current_node()) is not None:
        _once_after(node, _wrap_tokens)
    return _token(gradient)


def fake_token(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    dense = private.in_compiled_autograd()
    return like.new_empty(shape) if dense else store.fake_handle(like, shape)


def for_autograd(value: Gradient | Tensor) -> Tensor:
    lazy = LazyGradient(value)
    return lazy.revealed() if private.in_compiled_autograd() else lazy


@torch.library.custom_op("moda_dispatch::stream_dense_gradient", mutates_args=(), tags=store.TAGS)
def _densify(token: Tensor) -> Tensor:
    dense: Tensor = wiring.run_on(token.device, opened(token).dense)
    return dense


@torch.library.custom_op("moda_dispatch::stream_copied_gradient", mutates_args=(), tags=store.TAGS)
def _copy(dense: Tensor) -> Tensor:
    return _token(Gradient.borrowing(opened(dense).dense()))


_densify.register_fake(lambda token: token.new_empty(token.shape))
_copy.register_fake(lambda dense: store.fake_handle(dense, dense.shape))


def into_operator(tensor: Tensor) -> Tensor:
    """What a traced backward gives an operator for the stream's gradient."""
    if isinstance(tensor, LazyGradient):
        value = tensor.cell.value
        if not tensor.cell.revealed:
            return _token(value) if isinstance(value, Gradient) else value
        tensor = tensor.revealed()
    # The operator holds on to a dense gradient, and a graph reuses the memory of its own tensors.
    return tensor if private.is_graph_input(tensor) else _copy(tensor)


def unwrap_on_leaving(handle: Tensor) -> None:
    """While tracing, makes a token of the gradient of a handle that came into the graph."""
    if handle.requires_grad and private.is_graph_input(handle):
        handle.register_hook(_unwrapped)


def _unwrapped(gradient: Tensor) -> Tensor:
    value = gradient.cell.value if isinstance(gradient, LazyGradient) else gradient
    return _token(value) if isinstance(value, Gradient) else value
