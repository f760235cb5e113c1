"""Calls of torch's private names."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

group_all_gather: Callable[..., Any] = dist.ProcessGroup._allgather_base
group_reduce_scatter: Callable[..., Any] = dist.ProcessGroup._reduce_scatter_base
DispatchMode = TorchDispatchMode
assert_async = torch._assert_async
scaled_mm: Callable[..., torch.Tensor] = torch._scaled_mm
disable_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
_GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_backward_pre_hooks,
    torch.nn.modules.module._global_backward_hooks,
)
_HARMLESS_HOOKS = "deepspeed.", "hf_autotp.engine.", "hf_autotp.parallel.replay", "torch.utils.module_tracker"


def foreach_norm(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch._foreach_norm(list(tensors), dtype=dtype)


def foreach_copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def pause_stream(cycles: int) -> None:
    """Holds back the current CUDA stream, and not the host."""
    torch.cuda._sleep(cycles)


def running_graph() -> int:
    """Returns a number for the innermost backward pass that is running on this thread, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return running_graph() != -1


def version_of(tensor: torch.Tensor) -> int:
    """Returns a count that each change in place raises."""
    return tensor._version


def tensor_without_storage(kind: type[torch.Tensor], like: torch.Tensor, device: torch.device) -> Any:
    """Returns a tensor whose class serves all operations on it, with the shape, the strides and the type of `like`."""
    return torch.Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype, device=device)


def untyped(storage: Any) -> torch.UntypedStorage:
    """Returns the bytes behind a storage that a pickler is given. The public method warns that its class is old."""
    return getattr(storage, "_untyped_storage", storage)


def changes_first_operand(operation: Any) -> bool:
    alias = operation._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def is_bare(module: torch.nn.Module) -> bool:
    """Tells whether a call would run its class's forward and nothing else."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return not hooks and not any(_GLOBAL_HOOKS) and "forward" not in vars(module)


def is_last_pre_hook(pre_hook: Callable[..., Any], module: torch.nn.Module) -> bool:
    """Tells whether the forward gets the very objects that `pre_hook` gives.

    A backward hook would have them wrapped.
    """
    if module._backward_pre_hooks or module._backward_hooks or any(_GLOBAL_HOOKS):
        return False
    return list(module._forward_pre_hooks.values())[-1] == pre_hook


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Returns a module's own hooks and the global ones, apart from the engine's and those of torch's counters."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    hooks = [hook for table in filter(None, tables + _GLOBAL_HOOKS) for hook in table.values()]
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith(_HARMLESS_HOOKS)]


def state_saver_of(kind: type[torch.nn.Module]) -> Callable[..., None]:
    """Returns the method that puts a module's own tensors into a state dict."""
    return kind._save_to_state_dict


def set_state_saver(module: torch.nn.Module, save: Callable[..., None]) -> None:
    vars(module)["_save_to_state_dict"] = save


def gradient_hooks_of(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """Returns the table of the hooks from `register_hook`, which autograd runs in its order."""
    return tensor._backward_hooks or {}


def accumulation_hooks_of(tensor: torch.Tensor) -> Iterable[Callable[..., Any]]:
    return (tensor._post_accumulate_grad_hooks or {}).values()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def compiled_in_place(model: Any) -> Any:
    """Returns the module inside what `torch.compile` gives, compiled in the same way. Any other is left as it is."""
    if not isinstance(model, import_module("torch._dynamo").OptimizedModule):
        return model
    module = model._orig_mod
    module._compiled_call_impl = model.dynamo_ctx(module._call_impl)
    return module


def hide_from_compiler(kind: type[torch.Tensor]) -> None:
    """Has `torch.compile` end its graph at each use of such a tensor, which it would otherwise take for a plain one."""
    import_module("torch._dynamo.config").nontraceable_tensor_subclasses.add(kind)


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)
