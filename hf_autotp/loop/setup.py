"""Sets up a hand-written loop: `initialize` stands in for `deepspeed.initialize`."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import deepspeed
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hf_autotp import _upstream, launch
from hf_autotp.config.reading import ConfigSource
from hf_autotp.config.resolve import refuse_auto, resolve_config, tp_size_of
from hf_autotp.engine.groups import fit_groups
from hf_autotp.engine.optimizers import check_configured_optimizer, check_given_once, check_optimizer
from hf_autotp.engine.zero3 import building_engine, loaded_dtype
from hf_autotp.errors import RefusalError
from hf_autotp.loop.engine import Engine
from hf_autotp.loop.loader import StepLoader
from hf_autotp.loop.settings import complete_without_arguments, fill_from_model
from hf_autotp.mesh import get_mesh
from hf_autotp.parallel.replay import Replay
from hf_autotp.run.arguments import check_switches, job_of, put_in_force
from hf_autotp.run.job import Job
from hf_autotp.run.load_model import load_on_all_ranks
from hf_autotp.run.steps import CountTargets, Stepper
from hf_autotp.run.targets import count_targets as count_own_targets
from hf_autotp.run.targets import shifts_labels
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.weights.loading import Name

_TIMEOUT = timedelta(minutes=30)  # that of the trainers


def initialize(
    args: transformers.TrainingArguments | Namespace | None = None,
    model: nn.Module | Name | None = None,
    optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | DataLoader[Any] | None = None,
    lr_scheduler: Any = None,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    autotp_size: int | None = None,
    count_targets: CountTargets | None = None,
    autotp_check: bool = True,
    replica_check_steps: int = 50,
    autotp_fp8: bool = False,
    autotp_deal_experts: bool = True,
    autotp_offload_activations: bool = False,
    autotp_keep_attention: bool = False,
    autotp_async_save: bool = False,
    autotp_keep_global_batch: bool = False,
) -> tuple[Engine, Any, StepLoader | None, Any]:
    """Gives the engine, the optimizer, the loader and the scheduler, as DeepSpeed does. All ranks must call it.

    Args:
        args: `TrainingArguments`, which then hold the config and fill its "auto" values; or parsed flags with a
            `deepspeed_config`.
        model: A model, or what `load_model` takes.
        optimizer: An optimizer, or a function from the parameters to one. Leave it out if the config has one.
        model_parameters: For an optimizer from the config or a function. By default, all that are trainable.
        training_data: A dataset, which is shuffled, or the `DataLoader` that one process would use for a micro-batch.
        lr_scheduler: A scheduler, or a function from the optimizer to one. The engine steps it.
        count_targets: Gives the number that a micro-batch's loss is a mean over. By default that is its labels, or
            else its rows.
        autotp_check: Whether the sharding of an untested architecture is first tried in a dry run.
        replica_check_steps: The steps between two comparisons of a TP group's replicated weights. They are also
            compared after the first step and at each save. 0 turns all of that off.
        autotp_fp8: Whether wide layers multiply in FP8 while they are trained.
        autotp_deal_experts: Whether narrow experts are dealt to the ranks whole, and not each split by features.
        autotp_offload_activations: Whether what checkpointed layers keep goes to the host.
        autotp_keep_attention: Whether they keep attention's output. Either of these two switches checkpointing on.
        autotp_async_save: Whether `save_checkpoint` returns once the state is in host memory, and writes it meanwhile.
        autotp_keep_global_batch: Whether the accumulation is multiplied by the TP size. With `TrainingArguments`, give
            it to them.
    """
    if model is None:
        raise RefusalError("initialize needs a model: an object, a name or a config.")
    if not isinstance(replica_check_steps, int) or replica_check_steps < 0:
        raise RefusalError(
            f"replica_check_steps is {replica_check_steps!r}. Give a number of steps, or 0 for no check."
        )
    check_switches(
        {
            "autotp_deal_experts": autotp_deal_experts,
            "autotp_offload_activations": autotp_offload_activations,
            "autotp_keep_attention": autotp_keep_attention,
            "autotp_async_save": autotp_async_save,
            "autotp_keep_global_batch": autotp_keep_global_batch,
        }
    )
    if autotp_keep_global_batch and isinstance(args, transformers.TrainingArguments):
        raise RefusalError("With TrainingArguments, give autotp_keep_global_batch to them and not to initialize.")
    job = _start_job(args, config, autotp_size)
    check_configured_optimizer(job.config)
    check_given_once(job.config, "initialize", optimizer=optimizer, scheduler=lr_scheduler)
    if optimizer is None and "optimizer" not in job.config:
        raise RefusalError('initialize needs an optimizer. Pass one, or add an "optimizer" section to the config.')
    module = model if isinstance(model, nn.Module) else load_on_all_ranks(model, job.mesh).train()
    module = _upstream.compiled_in_place(module)
    if isinstance(args, transformers.TrainingArguments):
        job = put_in_force(job, args, loaded_dtype(module))
    else:
        loaders_batch = getattr(training_data, "batch_size", None)
        job = complete_without_arguments(job, loaders_batch, loaded_dtype(module), autotp_keep_global_batch)
    fill_from_model(job.config, without_adapters(module))
    batches = _as_loader(training_data, job.micro_batch, collate_fn)

    job = replace(
        job,
        checks=autotp_check and getattr(args, "autotp_check", True),
        is_fp8=autotp_fp8 or job.is_fp8,
        deals_experts=autotp_deal_experts and job.deals_experts,
        replay=Replay(
            autotp_offload_activations or job.replay.offload_activations,
            autotp_keep_attention or job.replay.keep_attention,
        ),
    )
    job.distribute(module, job.plan(module))
    sharded = job.prepare_for_engine(module)
    parameters = [p for p in module.parameters() if p.requires_grad] if model_parameters is None else model_parameters
    if optimizer is not None:
        optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer(parameters)
        check_optimizer(optimizer)
        fit_groups(optimizer, lr_scheduler)
    with building_engine(job.mesh), sharded.watch.paused():
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=optimizer, model_parameters=parameters, lr_scheduler=lr_scheduler, config=job.config
        )
    sharded.adopt_engine(engine)
    job.log_summary(sharded)

    stepper = Stepper(job.mesh)
    stepper.use_seed(torch.initial_seed())
    count = count_targets or partial(count_own_targets, shifts=shifts_labels(module))
    loader = None if batches is None else StepLoader(batches, stepper, job.accumulation, count)
    async_save = autotp_async_save or getattr(args, "autotp_async_save", False)
    engine = Engine.adopt(engine, job, stepper, loader, replica_check_steps, async_save)
    return engine, engine.optimizer, loader, engine.lr_scheduler


def _start_job(
    args: transformers.TrainingArguments | Namespace | None, source: ConfigSource | None, autotp_size: int | None
) -> Job:
    if isinstance(args, transformers.TrainingArguments):
        if source is not None or autotp_size is not None:
            raise RefusalError("With TrainingArguments, give the config and autotp_size to them and not to initialize.")
        refuse_auto(getattr(args, "autotp_size", None))
        job = job_of(args)
    else:
        if source is not None and getattr(args, "deepspeed_config", None) is not None:
            raise RefusalError("Both config and args.deepspeed_config are set. Keep one.")
        source = getattr(args, "deepspeed_config", None) if source is None else source
        config = resolve_config(source, autotp_size or getattr(args, "autotp_size", None), launch.rank_count())
        job = None if config is None else Job(config, get_mesh(tp_size_of(config), _TIMEOUT))
    if job is None:
        raise RefusalError("initialize needs a DeepSpeed config or an autotp_size.")
    return job


def _as_loader(
    data: Dataset[Any] | DataLoader[Any] | None, micro_batch: int, collate: Callable[[list[Any]], Any] | None
) -> DataLoader[Any] | None:
    if isinstance(data, DataLoader):
        if data.batch_size not in (None, micro_batch):
            raise RefusalError(
                f"The DataLoader has batch_size={data.batch_size}, but train_micro_batch_size_per_gpu is "
                f"{micro_batch}. Give them the same value."
            )
        if collate is not None:
            raise RefusalError("training_data is a DataLoader, so give collate_fn to it and not to initialize.")
        return data
    shuffles = not isinstance(data, IterableDataset)
    return None if data is None else DataLoader(data, micro_batch, shuffle=shuffles, collate_fn=collate)
