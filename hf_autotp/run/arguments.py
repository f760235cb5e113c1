"""Turns `TrainingArguments`, transformers' or ours, into a job, and puts that job's config in force."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import copy, deepcopy
from dataclasses import replace
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin, DistributedType, PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from hf_autotp import launch
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import merge_sources, resolve_config, tp_size_of
from hf_autotp.engine.optimizers import check_configured_optimizer, check_optimizer_name
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh, get_mesh, provisional_mesh
from hf_autotp.parallel.replay import Replay
from hf_autotp.run.job import HALF_TYPES, Job
from hf_autotp.weights.deferring import defer_under


def job_of(args: TrainingArguments) -> Job | None:
    """Returns the job that the arguments ask for, or None if nothing asks for DeepSpeed.

    The first call resolves `args.deepspeed` and joins the ranks. Later ones give the same job, unless the script has
    changed the config or the TP size.
    """
    job: Job | None = getattr(args, "_autotp_job", None)
    if job is not None and _is_current(job, args):
        return job
    if (config := _requested_config(args)) is None:
        return None
    if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise RefusalError(
            "parallelism_config does not work with hf_autotp: autotp_size sets the layout. Leave it out of "
            "accelerate's YAML file and flags."
        )
    if launch.on_cpu():
        args.use_cpu = True  # or transformers would refuse bf16
    elif args.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise RefusalError("use_cpu is set, but DeepSpeed has chosen the GPU. To hide it, set CUDA_VISIBLE_DEVICES=''.")
    timeout, is_undecided = timedelta(seconds=args.ddp_timeout), _tp_size_asked_for(args) == "auto"
    mesh = provisional_mesh(timeout) if is_undecided else get_mesh(tp_size_of(config), timeout)
    job = Job(config, mesh, is_undecided)
    args.deepspeed, args._autotp_job = deepcopy(config), job
    return job


def put_in_force(job: Job, args: TrainingArguments, model_dtype: torch.dtype | None = None) -> Job:
    """Completes the job from the arguments as they are now, and makes it the one that transformers sees."""
    _check_arguments(args)
    if getattr(args, "autotp_keep_global_batch", False):
        job = _keep_global_batch(job, args)
    args.distributed_state = declare_ranks(job.mesh)
    job = job.completed(
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps,
        precision_flags=[name for name in HALF_TYPES if getattr(args, name) or args.mixed_precision == name],
        model_dtype=model_dtype,
        micro_batch_name="per_device_train_batch_size",
    )
    args.hf_deepspeed_config = in_force = _filled_from(args, job)
    if getattr(args, "refuses_stock_trainers", False) and job.mesh.tp.size > 1:  # ours clear the mark, and come again
        is_trls = any(kind.__module__.startswith("hf_autotp.trl.") for kind in type(args).__mro__)
        in_force.trainer_config_finalize = _refuse_trls_trainer if is_trls else _refuse_stock_trainer
    defer_under(in_force)
    with accelerate_environment():
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=in_force)
    checks, is_fp8 = getattr(args, "autotp_check", True), getattr(args, "autotp_fp8", False)
    replay = Replay(*(getattr(args, f"autotp_{name}", False) for name in Replay._fields))
    deals = getattr(args, "autotp_deal_experts", True)
    return replace(job, config=in_force.config, checks=checks, is_fp8=is_fp8, deals_experts=deals, replay=replay)


def check_switches(switches: Mapping[str, object]) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise RefusalError(f"{name} is {value!r}. Give True or False.")


def accelerate_environment() -> AbstractContextManager[None]:
    """Has accelerate use DeepSpeed with our config alone. Its own changes to these variables end with the block."""
    return patch_environment(
        accelerate_use_deepspeed="true",
        accelerate_use_cpu="false",
        accelerate_config_ds_fields="",
        accelerate_deepspeed_zero3_init="false",
    )


def _keep_global_batch(job: Job, args: TrainingArguments) -> Job:
    """Multiplies the accumulation by the TP size. It clears the setting, so that a copy of `args` is not multiplied."""
    args.gradient_accumulation_steps *= job.mesh.tp.size
    args.autotp_keep_global_batch = False
    job = job.keeping_global_batch()
    args.deepspeed, args._autotp_job = deepcopy(job.config), job
    return job


def _tp_size_asked_for(args: TrainingArguments) -> int | str | None:
    return getattr(args, "autotp_size", None)  # which transformers' own arguments lack


def _is_current(job: Job, args: TrainingArguments) -> bool:
    sizes = ["auto"] if job.is_undecided else [None, job.mesh.tp.size]
    return args.deepspeed == job.config and _tp_size_asked_for(args) in sizes


def _requested_config(args: TrainingArguments) -> Config | None:
    if (tp_size := _tp_size_asked_for(args)) != "auto":
        return resolve_config(args.deepspeed, tp_size, launch.rank_count())
    config = merge_sources(args.deepspeed, None) or {}  # our defaults depend on the layout
    if tp_size_of(config) is not None:
        raise RefusalError(f'autotp_size is "auto", but {tp_size_of(config)} in the DeepSpeed config. Keep one.')
    return {"zero_optimization": {}} | config


def _filled_from(args: TrainingArguments, job: Job) -> HfTrainerDeepSpeedConfig:
    """Has transformers fill the config's other "auto" values. Making its config object puts that in force."""
    values = copy(args)  # the precision may come from the model, and must not follow the arguments to another
    values.bf16, values.fp16 = job.dtype == torch.bfloat16, job.dtype == torch.float16
    values.bf16_full_eval = values.fp16_full_eval = False
    config = HfTrainerDeepSpeedConfig(job.config)
    config.trainer_config_process(values)
    if config.mismatches:
        raise RefusalError(
            "\n".join(["The DeepSpeed config (ds) and the training arguments (hf) disagree:", *config.mismatches])
            + '\nSet these keys to "auto" in the config, or give the arguments the same values.'
        )
    return config


def declare_ranks(mesh: Mesh) -> PartialState:
    """Tells accelerate of the ranks. On CPU it would either count one process or leave DeepSpeed out."""
    with accelerate_environment():
        state = PartialState(cpu=launch.on_cpu())
    state.distributed_type = DistributedType.DEEPSPEED
    state.backend = dist.get_backend()
    state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
    state.local_process_index, state.device = launch.local_rank(), mesh.device
    return state


def _check_arguments(args: TrainingArguments) -> None:
    """Refuses the arguments under which a run would not equal one process."""
    refusals = {
        "auto_find_batch_size": (args.auto_find_batch_size, "one rank would retry alone. Set the batch size yourself."),
        "fsdp": (args.fsdp, "DeepSpeed divides the model here. Leave it out."),
        "parallelism_config": (args.parallelism_config, "autotp_size sets the layout. Leave it out."),
        "accelerator_config.split_batches": (
            args.accelerator_config.split_batches,
            "per_device_train_batch_size is the micro-batch of one TP group. Leave it out.",
        ),
        "train_sampling_strategy='batch_rebalance'": (
            args.train_sampling_strategy == "batch_rebalance",
            "it takes every rank for a replica. Use 'group_by_length'.",
        ),
    }
    for setting, (is_set, reason) in refusals.items():
        if is_set:
            raise RefusalError(f"{setting} does not work with hf_autotp: {reason}")
    check_configured_optimizer(args.deepspeed)
    check_optimizer_name(args.optim.value, f"optim={args.optim.value!r}")


def _refuse_stock_trainer(*_: object) -> NoReturn:
    raise RefusalError(
        "These arguments are hf_autotp's, but the trainer is not, so stock AutoTP would run, which gives wrong "
        "predictions and losses and saves no weights. Import the trainer from hf_autotp or hf_autotp.trl too, or for "
        "a subclass write: class MyTrainer(hf_autotp.AutoTPMixin, TheirTrainer)."
    )


def _refuse_trls_trainer(*_: object) -> NoReturn:
    raise TypeError(
        "These arguments are hf_autotp.trl's, but the trainer is not, and TRL's own would take one rank's part of the "
        "vocabulary for all of it. Import the trainer from hf_autotp.trl too."
    )
