"""Calls of DeepSpeed's private names."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from hf_autotp.overrides import temporarily

if TYPE_CHECKING:  # nothing is imported from them before the check
    from deepspeed import DeepSpeedEngine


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


def hook_gradients(zero: Any, weights: Iterable[torch.Tensor], hook: Callable[[torch.Tensor], None]) -> None:
    """Calls `hook` for each weight that gets a gradient, until ZeRO is destroyed."""
    zero._grad_acc_hooks += [weight.register_post_accumulate_grad_hook(hook) for weight in weights]


def with_gradient_norm(zero: Any, norm: torch.Tensor) -> AbstractContextManager[None]:
    """Has ZeRO's step clip by `norm`, which includes the loss scale."""
    if hasattr(zero, "scaled_global_norm"):
        return temporarily(zero, scaled_global_norm=lambda: norm.cpu())
    return temporarily(zero, _get_norm_groups=lambda: [norm.cpu()])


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


def saving_shards_only(engine: "DeepSpeedEngine") -> AbstractContextManager[None]:
    """Keeps `save_checkpoint` from writing anything except through the engine's `checkpoint_engine`."""
    return temporarily(engine, _copy_recovery_script=lambda folder: None, _write_latest_tag=lambda folder, tag: None)


def flat_buffer_shapes(engine: "DeepSpeedEngine") -> list[dict[str, torch.Size]]:
    """Returns each parameter group's names and shapes on this TP rank, in the order of ZeRO's buffer."""
    return engine._get_zero_param_shapes()
