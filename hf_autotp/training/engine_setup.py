"""Brings a set of training arguments, transformers' or ours, into agreement with the config and the mesh."""

from contextlib import AbstractContextManager
from copy import copy, deepcopy
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin, DistributedType, PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from hf_autotp import launch
from hf_autotp.config.completion import HALF_TYPES, settle_engine_choices, settle_global_batch, settle_precision
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import is_zero3, merge_sources, resolve_config, tp_size_of
from hf_autotp.mesh import Mesh, get_mesh, provisional_mesh
from hf_autotp.training.limits import check_arguments, refuse_stock_trainer
from hf_autotp.weights.deferring import defer_under


def is_undecided(args: Any) -> bool:
    """Whether the layout is left to the planner, which runs once a trainer has the model."""
    return getattr(args, "autotp_size", None) == "auto"


def requested_config(args: Any) -> Config | None:
    """What the arguments or the launcher ask of DeepSpeed, if anything. `args` may be None."""
    if not is_undecided(args):
        return resolve_config(getattr(args, "deepspeed", None), getattr(args, "autotp_size", None), launch.rank_count())
    config = merge_sources(args.deepspeed, None) or {}  # our defaults depend on the layout
    if tp_size_of(config) is not None:
        raise ValueError(f'autotp_size is "auto", but {tp_size_of(config)} in the DeepSpeed config. Keep one.')
    return {"zero_optimization": {}} | config


def start_engine_job(args: Any) -> Mesh | None:
    """Resolve `args.deepspeed` and join the ranks. Gives None, and changes nothing, if nothing asks for DeepSpeed."""
    if (config := requested_config(args)) is None:
        return None
    if launch.on_cpu():
        args.use_cpu = True  # or transformers would refuse bf16
    elif args.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise ValueError("use_cpu is set, but DeepSpeed has chosen the GPU. To hide it, set CUDA_VISIBLE_DEVICES=''.")
    args.deepspeed = config
    timeout = timedelta(seconds=args.ddp_timeout)
    return provisional_mesh(timeout) if is_undecided(args) else get_mesh(tp_size_of(config), timeout)


def accelerate_environment() -> AbstractContextManager[None]:
    """Inside, accelerate uses DeepSpeed with our config alone. Its own changes to these variables end with it."""
    return patch_environment(
        accelerate_use_deepspeed="true",
        accelerate_use_cpu="false",
        accelerate_config_ds_fields="",
        accelerate_deepspeed_zero3_init="false",
    )


def install_config(args: Any, mesh: Mesh, model_dtype: torch.dtype | None = None) -> None:
    """Put `args.deepspeed` in force, with its "auto" values taken from the arguments as they are now."""
    check_arguments(args)
    _declare_ranks(args, mesh)
    config: Any = resolve_config(args.deepspeed, 1, mesh.dp.size) if is_undecided(args) else deepcopy(args.deepspeed)
    batch = args.per_device_train_batch_size, args.gradient_accumulation_steps, mesh.dp.size
    settle_global_batch(config, *batch, micro_batch_name="per_device_train_batch_size")
    flags = [name for name in HALF_TYPES if getattr(args, name) or args.mixed_precision == name]
    precision = settle_precision(config, flags, model_dtype)
    settle_engine_choices(config)
    filler = copy(args)  # the precision may come from the model, and must not follow the arguments to another
    filler.bf16, filler.fp16 = precision == "bf16", precision == "fp16"
    filler.bf16_full_eval = filler.fp16_full_eval = False

    args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(config)
    args.hf_deepspeed_config.trainer_config_process(filler)
    if mismatches := args.hf_deepspeed_config.mismatches:
        raise ValueError(
            "\n".join(["The DeepSpeed config (ds) and the training arguments (hf) disagree:", *mismatches])
            + '\nSet these keys to "auto" in the config, or give the arguments the same values.'
        )
    if getattr(args, "refuses_stock_trainers", False) and mesh.tp.size > 1:  # ours clear the mark, and come here again
        args.hf_deepspeed_config.trainer_config_finalize = refuse_stock_trainer
    if is_zero3(config):
        defer_under(args.hf_deepspeed_config)
    with accelerate_environment():
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)


def _declare_ranks(args: Any, mesh: Mesh) -> None:
    """On CPU, accelerate either counts one process or leaves DeepSpeed out."""
    with accelerate_environment():
        state = args.distributed_state = PartialState(cpu=launch.on_cpu())
    state.distributed_type = DistributedType.DEEPSPEED
    state.backend = dist.get_backend()
    state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
    state.local_process_index, state.device = launch.local_rank(), mesh.device
