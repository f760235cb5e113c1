"""The one place that touches other libraries' private functions and variables. Importing it checks the contract.

Private methods are overridden where their class is subclassed.
"""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from hf_autotp._contract import check
from hf_autotp.overrides import temporarily

if TYPE_CHECKING:  # nothing is imported from them before the check
    from deepspeed import DeepSpeedEngine
    from transformers import PreTrainedConfig, PreTrainedModel

check()

# torch 2.13 renamed them, and warns of the old names.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
group_all_gather: Callable[..., Any] = dist.ProcessGroup._allgather_base
group_reduce_scatter: Callable[..., Any] = dist.ProcessGroup._reduce_scatter_base
assert_async = torch._assert_async
disable_torch_function = torch._C.DisableTorchFunctionSubclass
_GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_backward_pre_hooks,
    torch.nn.modules.module._global_backward_hooks,
)
_HARMLESS_HOOKS = "deepspeed.", "hf_autotp.engine.", "torch.utils.module_tracker"


def foreach_norm(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch._foreach_norm(list(tensors), dtype=dtype)


def foreach_copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: torch.Tensor) -> int:
    """Returns a count that each change in place raises."""
    return tensor._version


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
    hooks = (hook for table in (*tables, *_GLOBAL_HOOKS) for hook in table.values())
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith(_HARMLESS_HOOKS)]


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


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


@contextmanager
def without_shared_memory_op() -> Iterator[None]:
    """Keeps DeepSpeed from compiling its CPU all-reduce, which we never call.

    Its build waits forever on the lock file of a killed build, and the op crashes unless LOCAL_SIZE is set.
    """
    backend: Any = import_module("deepspeed.comm.torch")
    build, backend.build_shm_op = backend.build_shm_op, lambda: None
    try:
        yield
    finally:
        backend.build_shm_op = build


def removed_config_keys() -> dict[str, str]:
    """Returns DeepSpeed's own explanation of each key that it no longer takes."""
    config = import_module("deepspeed.runtime.config")
    zero_keys = {f"zero_optimization.{key}": why for key, why in config._REMOVED_ZERO_CONFIG_KEYS.items()}
    return config._REMOVED_TOP_LEVEL_CONFIG_KEYS | zero_keys


def deepspeed_groups(tp_size: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """Returns this rank's TP and DP groups, as the engine will use them."""
    groups = import_module("deepspeed.utils.groups")
    groups._init_tp_mesh_device(tensor_model_parallel_size=tp_size)
    return groups.get_tensor_model_parallel_group(), groups.get_data_parallel_group()


def deepspeed_tp_size() -> int:
    group = import_module("deepspeed.utils.groups")._TENSOR_MODEL_PARALLEL_GROUP
    return 1 if group is None else group.size()


@contextmanager
def allowing_another_engine() -> Iterator[None]:
    """Lets a process build a second engine with another dtype, and drops the warning that the model is sharded."""
    record: Any = import_module("deepspeed.runtime.tensor_parallel.init_utils")
    record._TP_MODEL_INIT_ARGS = None

    def is_news(entry: logging.LogRecord) -> bool:
        return "ds_autotp_parsed" not in entry.getMessage()

    logger = logging.getLogger("DeepSpeed")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def around_sub_groups(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Has ZeRO-3 divide a parameter group into its flat buffers by `wrapper(make_groups, parameters)`."""
    optimizer = import_module("deepspeed.runtime.zero.stage3").DeepSpeedZeroOptimizer_Stage3
    own = optimizer._create_fp16_sub_groups
    return temporarily(optimizer, _create_fp16_sub_groups=lambda self, each: wrapper(partial(own, self, each), each))


def shape_of(tensor: torch.Tensor) -> torch.Size:
    """Returns a parameter's shape, also while ZeRO-3 has partitioned it and it is empty."""
    return getattr(tensor, "ds_shape", tensor.shape)


def is_partitioned(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def partition_of(parameter: Any) -> torch.Tensor:
    """Returns this rank's flat, padded part of a partitioned parameter."""
    if parameter.ds_tensor.dtype == parameter.dtype:
        return parameter.ds_tensor
    return import_module("deepspeed").DeepSpeedEngine._get_param_fragment_func(None, parameter)


def stored_partition_of(parameter: Any) -> torch.Tensor:
    """Returns the tensor that ZeRO-3 keeps for a parameter. It is `partition_of`, unless that is quantized."""
    return parameter.ds_tensor


def partition_group_of(parameter: Any) -> dist.ProcessGroup:
    return parameter.ds_process_group


def partitioner(
    config: dict[str, Any], dtype: torch.dtype, group: dist.ProcessGroup | None, hpz_group: dist.ProcessGroup | None
) -> Callable[[torch.nn.Parameter], None]:
    """Gives a function that partitions a parameter over `group`, from the values that its first rank has."""
    # ZeRO-3 calls these at every step, and a user can do nothing about it.
    warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is", FutureWarning)
    groups: Any = import_module("deepspeed.utils.groups")
    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = hpz_group
    # Only when it is given a module does Init install the linear function that lets go of gathered weights.
    init = import_module("deepspeed.runtime.zero").Init(
        torch.nn.Module(), group, config_dict_or_path=config, dtype=dtype, zero_param_parallel_group=hpz_group
    )
    return lambda parameter: init._convert_to_zero_parameters([parameter])


def forget_partition(parameter: torch.Tensor) -> None:
    """Removes ZeRO-3's attributes, and leaves AutoTP's."""
    for name in list(vars(parameter)):
        if re.match("ds_(?!autotp|is_replaced)|all_gather|partition|item$|_z3_|_ds_zero", name):
            delattr(parameter, name)


def destroy_engine(engine: "DeepSpeedEngine") -> None:
    """Destroys an engine, and removes what ZeRO-3 would leave on the model to call it from under the next one."""
    if engine.zero_optimization_stage() == 3:
        engine.optimizer.empty_partition_cache()
        for module in engine.module.modules():
            for name in ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"):
                vars(module).pop(name, None)
        for parameter in engine.module.parameters():
            parameter.ds_persist = False
    engine.destroy()


def before_zero(prepare: Callable[[torch.optim.Optimizer], None]) -> AbstractContextManager[None]:
    """Has an engine call `prepare` on its optimizer, before ZeRO flattens the groups.

    It also keeps ZeRO-1 for bf16 with fp32 gradients, for which DeepSpeed has a third optimizer, and leaves fp32
    weights as they are at every stage.
    """
    engine = import_module("deepspeed").DeepSpeedEngine
    choose_wrapper = engine._do_optimizer_sanity_check

    def prepare_and_choose(self: Any, optimizer: torch.optim.Optimizer) -> str:
        prepare(optimizer)
        choose_wrapper(self, optimizer)
        return "zero_optimization"

    return temporarily(engine, _do_optimizer_sanity_check=prepare_and_choose, _keeps_params_in_fp32=lambda self: True)


def remove_gradient_hooks(zero: Any) -> None:
    """Keeps ZeRO-1 or ZeRO-2 from hearing of each gradient during backward."""
    while zero._grad_acc_hooks:
        zero._grad_acc_hooks.pop().remove()


def with_gradient_norm(zero: Any, norm: torch.Tensor) -> AbstractContextManager[None]:
    """Has ZeRO's step clip by `norm`, which includes the loss scale."""
    if hasattr(zero, "scaled_global_norm"):
        return temporarily(zero, scaled_global_norm=lambda: norm.cpu())
    return temporarily(zero, _get_norm_groups=lambda: [norm])


def before_regathering(zero3: Any, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Has ZeRO-3's step call `action` once the partitions are new, before it gathers the small weights again."""
    finish = zero3._post_step

    def act_and_finish(*args: Any) -> None:
        action()
        finish(*args)

    return temporarily(zero3, _post_step=act_and_finish)


def stepping_before_copying(zero3: Any) -> AbstractContextManager[None]:
    """Keeps CPU Adam from copying a whole buffer's weights to the GPU as it steps."""
    return temporarily(zero3, _can_copy_back_from_cpu_adam=lambda buffer: False)


def mark_as_sharded(model: torch.nn.Module) -> None:
    """Keeps the engine from sharding the model's shards again."""
    vars(model)["ds_autotp_parsed"] = True


def wrap_loader(
    load: Callable[..., Any], read: Callable[..., Any], convert: Callable[..., Any], uses_zero_init: Callable[[], bool]
) -> None:
    """Replaces how transformers loads a model's stored tensors, and how it reads and converts each.

    The first three each get the function that they replace as their first argument.
    """
    loading: Any = import_module("transformers.core_model_loading")
    modeling: Any = import_module("transformers.modeling_utils")
    own_convert = loading.WeightConverter.convert
    modeling.convert_and_load_state_dict_in_model = partial(load, modeling.convert_and_load_state_dict_in_model)
    loading._materialize_copy = partial(read, loading._materialize_copy)
    loading.WeightConverter.convert = lambda *args, **context: convert(own_convert, *args, **context)
    modeling.is_deepspeed_zero3_enabled = uses_zero_init
    token_adapters: Any = sys.modules.get("peft.tuners.trainable_tokens.layer")
    if token_adapters is not None:  # which would take a full embedding on the host for a partition on a GPU
        token_adapters.check_deepspeed_zero3_enabled = uses_zero_init


def without_zero_init() -> AbstractContextManager[None]:
    return temporarily(import_module("transformers.modeling_utils"), is_deepspeed_zero3_enabled=lambda: False)


def from_config(model_class: Any, config: "PreTrainedConfig", **options: Any) -> "PreTrainedModel":
    """Builds a model from a config, for an Auto class or a model's own."""
    return (getattr(model_class, "from_config", None) or model_class._from_config)(config, **options)


def initialise_weights(model: "PreTrainedModel", module: torch.nn.Module) -> None:
    model._init_weights(module)


def saving_shards_only(engine: "DeepSpeedEngine") -> AbstractContextManager[None]:
    """Keeps `save_checkpoint` from writing anything except through the engine's `checkpoint_engine`."""
    return temporarily(engine, _copy_recovery_script=lambda folder: None, _write_latest_tag=lambda folder, tag: None)


def flat_buffer_shapes(engine: "DeepSpeedEngine") -> list[dict[str, torch.Size]]:
    """Returns each parameter group's names and shapes on this TP rank, in the order of ZeRO's buffer."""
    return engine._get_zero_param_shapes()


@contextmanager
def as_running_loader(loader: object) -> Iterator[None]:
    """Shows accelerate the loader that is being iterated, for `gather_for_metrics` and `batch_eval_metrics`."""
    state = import_module("accelerate.state").GradientState()
    state._add_dataloader(loader)
    try:
        yield
    finally:
        if loader in state.dataloader_references:
            state._remove_dataloader(loader)


def accelerate_states() -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the two process-wide dictionaries behind every PartialState and AcceleratorState."""
    state = import_module("accelerate.state")
    return state.PartialState._shared_state, state.AcceleratorState._shared_state


def stored_weights(model: "PreTrainedModel", weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weights that `save_pretrained` writes: a tied one once, and none that the model leaves out."""
    kept = {name: weight for name, weight in weights.items() if name not in (model._keys_to_ignore_on_save or ())}
    return import_module("transformers.modeling_utils").remove_tied_weights_from_state_dict(kept, model)


def converts_weights(model: "PreTrainedModel") -> bool:
    """Tells whether the model's files hold some weights cut or merged otherwise than its modules do."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    converter = import_module("transformers.core_model_loading").WeightConverter
    return any(isinstance(conversion, converter) for conversion in conversions)
