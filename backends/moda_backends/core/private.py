"""Every private name of PyTorch's that we rely on. A test lists those that a new release lacks."""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
MISSING: list[str] = []


def _find(path: str) -> Any:
    """A name that is missing fails when it is called, so that the rest of the library works."""

    def lacking(*_: Any, **__: Any) -> Any:
        raise RuntimeError(f"moda_dispatch needs {path}, which PyTorch {torch.__version__} lacks")

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path)
        return lacking


# These two cost the host a fraction of what `current_stream` and `empty_strided` do.
current_cuda_stream = _find("torch._C:_cuda_getCurrentRawStream")
empty_on_gpu = _find("torch._C:_dynamo.guards._empty_strided_cuda")  # from tuples and a dtype
in_func_transform = _find("torch._C:_are_functorch_transforms_active")
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
backward_id = _find("torch._C:_current_graph_task_id")  # -1 outside a backward
forward_ad_enabled = _find("torch._C:_is_fwd_grad_enabled")
top_saved_tensor_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")
assert_on_device = _find("torch:_assert_async")
flash_forward = _find("torch:ops.aten._flash_attention_forward.default")
flash_backward = _find("torch:ops.aten._flash_attention_backward.default")
cudnn_forward = _find("torch:ops.aten._scaled_dot_product_cudnn_attention.default")
cudnn_backward = _find("torch:ops.aten._scaled_dot_product_cudnn_attention_backward.default")


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant  # While compiling, PyTorch 2.11 would always answer yes.
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@constant
def compiles_cuda_graphs() -> bool:
    """Whether the `torch.compile` that is tracing will put its work in CUDA graphs."""
    from torch._dynamo.symbolic_convert import tls

    output = getattr(getattr(tls, "current_tx", None), "output", None)
    settings: Any = getattr(getattr(output, "compiler_fn", None), "get_compiler_config", dict)()
    return bool(settings and settings.get("triton.cudagraphs"))


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its slow preparations for `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def in_backward() -> bool:
    return bool(backward_id() != -1)


def in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def version(tensor: Any) -> int:
    """How many times the tensor has been written in place."""
    return int(tensor._version)


def function_behind(tensor: torch.Tensor) -> type | None:
    """The `autograd.Function` that returned the tensor, or what it is a cast or a view of."""
    node: Any = tensor.grad_fn
    while node is not None and not hasattr(node, "_forward_cls") and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return getattr(node, "_forward_cls", None)


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def flop_formulas() -> list[dict[Any, Any]]:
    """Those of each `FlopCounterMode` that is counting, by operator."""
    counters = (getattr(mode, "counter", None) for mode in dispatch_modes())
    return [x.flop_registry for x in counters if x is not None and hasattr(x, "flop_registry")]
