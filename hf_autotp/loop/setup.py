"""`initialize`, which stands in for `deepspeed.initialize`."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import deepspeed
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hf_autotp import launch
from hf_autotp.config.completion import HALF_TYPES
from hf_autotp.config.normalise import Config
from hf_autotp.config.reading import ConfigSource
from hf_autotp.config.resolve import refuse_auto, resolve_config, tp_size_of
from hf_autotp.engine.distribute import distribute, prepare_for_engine
from hf_autotp.engine.lifetime import building_engine, note_engine
from hf_autotp.engine.optimizers import check_configured_optimizer, check_given_once, check_optimizer
from hf_autotp.engine.zero3 import loaded_dtype
from hf_autotp.loop.engine import Engine
from hf_autotp.loop.loader import CountTargets, StepLoader, label_counter
from hf_autotp.loop.settings import fill_from_model, fill_without_arguments
from hf_autotp.mesh import Mesh, get_mesh
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.training.engine_setup import install_config, start_engine_job
from hf_autotp.training.loading import load_on_all_ranks
from hf_autotp.weights.loading import Name

_TIMEOUT = timedelta(minutes=30)  # that of the trainers


def initialize(
    args: Any = None,
    model: nn.Module | Name | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | DataLoader[Any] | None = None,
    lr_scheduler: Any = None,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    autotp_size: int | None = None,
    count_targets: CountTargets | None = None,
    autotp_check: bool = True,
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
        autotp_check: Whether the split of an unproven architecture is first tried on a shrunken copy.
    """
    if model is None:
        raise ValueError("initialize needs a model: an object, a name or a config.")
    settings, mesh = _start_job(args, config, autotp_size)
    check_configured_optimizer(settings)
    check_given_once(settings, "initialize", optimizer=optimizer, scheduler=lr_scheduler)
    if optimizer is None and "optimizer" not in settings:
        raise ValueError('initialize needs an optimizer. Pass one, or add an "optimizer" section to the config.')
    module = model if isinstance(model, nn.Module) else load_on_all_ranks(model, mesh).train()
    if isinstance(args, transformers.TrainingArguments):
        install_config(args, mesh, loaded_dtype(module))
        settings = args.hf_deepspeed_config.config
    else:
        fill_without_arguments(settings, getattr(training_data, "batch_size", None), loaded_dtype(module), mesh)
    fill_from_model(settings, without_adapters(module))
    loader = _as_loader(training_data, settings["train_micro_batch_size_per_gpu"], collate_fn)

    dtype = next((dtype for name, dtype in HALF_TYPES.items() if settings[name]["enabled"]), torch.float32)
    distribute(module, mesh, dtype, settings, autotp_check and getattr(args, "autotp_check", True))
    prepare_for_engine(module, mesh, dtype, settings)
    parameters = [p for p in module.parameters() if p.requires_grad] if model_parameters is None else model_parameters
    if optimizer is not None:
        optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer(parameters)
        check_optimizer(optimizer)
    with building_engine(mesh):
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=optimizer, model_parameters=parameters, lr_scheduler=lr_scheduler, config=settings
        )
    note_engine(engine, mesh)
    accumulation, count = settings["gradient_accumulation_steps"], count_targets or label_counter(module)
    steps = None if loader is None else StepLoader(loader, mesh, accumulation, count)
    return Engine.adopt(engine, mesh, steps), engine.optimizer, steps, engine.lr_scheduler


def _start_job(args: Any, source: ConfigSource | None, autotp_size: int | None) -> tuple[Config, Mesh]:
    if isinstance(args, transformers.TrainingArguments):
        if source is not None or autotp_size is not None:
            raise ValueError("With TrainingArguments, give the config and autotp_size to them and not to initialize.")
        refuse_auto(getattr(args, "autotp_size", None))
        mesh = start_engine_job(args)
        config = args.deepspeed
    else:
        if source is not None and getattr(args, "deepspeed_config", None) is not None:
            raise ValueError("Both config and args.deepspeed_config are set. Keep one.")
        source = getattr(args, "deepspeed_config", None) if source is None else source
        config = resolve_config(source, autotp_size or getattr(args, "autotp_size", None), launch.rank_count())
        mesh = None if config is None else get_mesh(tp_size_of(config), _TIMEOUT)
    if mesh is None:
        raise ValueError("initialize needs a DeepSpeed config or an autotp_size.")
    return config, mesh


def _as_loader(data: Any, micro_batch: int, collate: Any) -> DataLoader[Any] | None:
    if isinstance(data, DataLoader):
        if data.batch_size not in (None, micro_batch):
            raise ValueError(
                f"The DataLoader has batch_size={data.batch_size}, but train_micro_batch_size_per_gpu is "
                f"{micro_batch}. Give them the same value."
            )
        if collate is not None:
            raise ValueError("training_data is a DataLoader, so give collate_fn to it and not to initialize.")
        return data
    shuffles = not isinstance(data, IterableDataset)
    return None if data is None else DataLoader(data, micro_batch, shuffle=shuffles, collate_fn=collate)
