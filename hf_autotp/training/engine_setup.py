"""Brings a set of training arguments, transformers' or ours, into agreement with the config and the mesh."""

import warnings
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
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup, resolve_config, tp_size_of
from hf_autotp.mesh import Mesh, get_mesh
from hf_autotp.training.limits import check_arguments

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def start_engine_job(args: Any) -> Mesh | None:
    """Resolve `args.deepspeed` and join the ranks. Gives None, and changes nothing, if nothing asks for DeepSpeed."""
    config = resolve_config(args.deepspeed, getattr(args, "autotp_size", None), launch.rank_count())
    if config is None:
        return None
    if launch.on_cpu():
        args.use_cpu = True  # or transformers would refuse bf16
    elif args.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise ValueError("use_cpu is set, but DeepSpeed has chosen the GPU. To hide it, set CUDA_VISIBLE_DEVICES=''.")
    args.deepspeed = config
    return get_mesh(tp_size_of(config), timedelta(seconds=args.ddp_timeout))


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
    config = deepcopy(args.deepspeed)
    _check_global_batch(config, args, mesh)
    precision = _choose_precision(config, args, model_dtype)
    filler = copy(args)  # the precision may come from the model, and must not follow the arguments to another
    filler.bf16_full_eval = filler.fp16_full_eval = False
    for name in _HALF_TYPES:
        config.setdefault(name, {})["enabled"] = name == precision
        setattr(filler, name, name == precision)
    # accelerate would swap any optimizer for CPU Adam under offload, SGD too.
    config["zero_force_ds_cpu_optimizer"] = False
    # These choose among DeepSpeed's ways to write and read shards, and our checkpoints have one format.
    config.pop("checkpoint", None)
    config["zero_optimization"].pop("elastic_checkpoint", None)

    args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(config)
    args.hf_deepspeed_config.trainer_config_process(filler)
    if mismatches := args.hf_deepspeed_config.mismatches:
        raise ValueError(
            "\n".join(["The DeepSpeed config (ds) and the training arguments (hf) disagree:", *mismatches])
            + '\nSet these keys to "auto" in the config, or give the arguments the same values.'
        )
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


def _check_global_batch(config: Config, args: Any, mesh: Mesh) -> None:
    """DeepSpeed wants train_batch_size times the TP size, so the true value is checked here and not passed on."""
    given, config["train_batch_size"] = config["train_batch_size"], "auto"
    micro_batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    true_size = micro_batch * accumulation * mesh.dp.size
    if given in ("auto", true_size):
        return
    explanation = (
        f"train_batch_size is {given} in the DeepSpeed config, but a step has {true_size} rows: "
        f"per_device_train_batch_size {micro_batch} x gradient_accumulation_steps {accumulation} x {mesh.dp.size} "
        'data-parallel replicas. Set it to "auto", and choose the batch with those two arguments.'
    )
    if given != true_size * mesh.tp.size:  # the only number that stock DeepSpeed accepts, so configs have it
        raise ValueError(explanation)
    warnings.warn(explanation, stacklevel=2)


def _choose_precision(config: Config, args: Any, model_dtype: torch.dtype | None) -> str | None:
    """What the arguments or the config ask for; else a 16-bit model keeps its type, as it would in one process."""
    enabled = {name: lookup(config, f"{name}.enabled") for name in _HALF_TYPES}
    asked = [name for name in _HALF_TYPES if enabled[name] or getattr(args, name) or args.mixed_precision == name]
    if len(asked) > 1:
        raise ValueError("Both bf16 and fp16 are set, between the arguments and the DeepSpeed config. Keep one.")
    for name in asked:
        if enabled[name] is False:
            raise ValueError(f'{name} is set, but {name}.enabled is false in the DeepSpeed config. Make that "auto".')
        return name
    return next((name for name, dtype in _HALF_TYPES.items() if dtype == model_dtype and enabled[name] is None), None)
