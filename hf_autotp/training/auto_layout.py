"""Carries out `autotp_size="auto"`: takes the layout that the planner recommends for a trainer's job."""

import warnings
from collections.abc import Callable

import torch
from torch import nn
from transformers import TrainingArguments

from hf_autotp._upstream import CHECKPOINTING
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup
from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.engine.zero3 import loaded_dtype
from hf_autotp.errors import RefusalError
from hf_autotp.hardware import known_tflops
from hf_autotp.log import logger
from hf_autotp.mesh import Mesh, possible_tp_sizes
from hf_autotp.planner.machines import Hardware, Rates
from hf_autotp.planner.search import ZEROS, best_of, divisors, estimates_of, sizes_by_tp, total_memory
from hf_autotp.planner.terms import Choice, Method
from hf_autotp.run.arguments import put_in_force
from hf_autotp.run.job import ACCUMULATION, MICRO_BATCH, Job
from hf_autotp.sharding.quantization import require_partitionable_quantization
from hf_autotp.training.planner_inputs import (
    UNKNOWN_GPU_TFLOPS,
    frozen_models_of,
    hardware_at_hand,
    longest_row,
    low_precision_of,
    offload_of,
    workload_of,
)


def choose_layout(
    undecided: Job, args: TrainingArguments, model: nn.Module | str | None, rows: object, method: Callable[[], Method]
) -> None:
    """Writes the planner's layout into `args`, at the global batch that they have. All ranks must call it."""
    if model is None or isinstance(model, str):
        raise RefusalError('autotp_size="auto" needs a model to plan for, and not model_init. Give a number instead.')
    job = put_in_force(undecided, args, loaded_dtype(model))

    def choose() -> Choice | RefusalError:
        try:
            return _best_choice(job, args, model, rows, method())
        except RefusalError as refusal:
            return refusal

    # The first rank decides, since the others may see other memory or other data.
    if isinstance(choice := job.mesh.broadcast(choose), RefusalError):
        raise choice
    config = {key: value for key, value in args.deepspeed.items() if key not in (MICRO_BATCH, ACCUMULATION)}
    args.deepspeed = config | {"zero_optimization": choice.zero_optimization() | config["zero_optimization"]}
    args.autotp_size, args.autotp_rates = choice.tp_size, None
    setattr(args, CHECKPOINTING, choice.checkpointing)
    args.autotp_offload_activations, args.autotp_keep_attention = choice.offload_activations, choice.keep_attention
    args.per_device_train_batch_size, args.gradient_accumulation_steps = choice.micro_batch, choice.accumulation
    if job.mesh.rank == 0:
        logger.info('hf_autotp: autotp_size="auto" takes %s', choice)


def _best_choice(job: Job, args: TrainingArguments, model: nn.Module, rows: object, method: Method) -> Choice:
    """Returns the best layout that fits, or else the smallest, which the forecast then warns of."""
    if not (seq_len := longest_row(args, rows)):
        raise RefusalError('autotp_size="auto" cannot tell the length of the rows from this data. Set autotp_seq_len.')
    hardware = _hardware(job.mesh, args.autotp_rates)
    tp_sizes = possible_tp_sizes(divisors(hardware.gpus_per_node))
    try:
        tp_specs, low = users_tp_specs(job.config), low_precision_of(job, model)
        all_sizes = sizes_by_tp(model, tp_sizes, tp_specs, low, frozen_models_of(method, args), job.extras)
    except RefusalError as error:
        raise RefusalError(f'autotp_size="auto" cannot plan for this model, so give a number. {error}') from None
    layouts = estimates_of(
        all_sizes, workload_of(job, args, seq_len, method), hardware, _open_zeros(args.deepspeed), job.replay
    )
    if not layouts:
        require_partitionable_quantization(model)  # the config asks for ZeRO-3
    if getattr(args, CHECKPOINTING):
        layouts = [each for each in layouts if each.choice.checkpointing] or layouts
    options = getattr(args, f"{CHECKPOINTING}_kwargs") or {}
    if any(map(options.get, ("use_reentrant", "selective", "context_fn"))):  # with which it would be refused
        layouts = [each for each in layouts if each.choice.keep_attention == job.replay.keep_attention]
    return (best_of(layouts) or min(layouts, key=total_memory)).choice


def _hardware(mesh: Mesh, rates: str | None) -> Hardware:
    hardware = hardware_at_hand(mesh)
    if rates is not None:
        return hardware.with_rates(Rates.read(rates))
    if mesh.device.type == "cuda" and known_tflops(mesh.device) is None:
        warnings.warn(
            f'autotp_size="auto" does not know the {torch.cuda.get_device_name(mesh.device)}, and takes it to have '
            f"{UNKNOWN_GPU_TFLOPS} TFLOP/s. Measure it with `hf-autotp doctor --write FILE`, and set autotp_rates.",
            stacklevel=2,
        )
    return hardware


def _open_zeros(config: Config) -> list[tuple[int, str]]:
    """Returns the ZeRO stages and offloads that the user's config leaves open."""
    stage = lookup(config, "zero_optimization.stage")
    stage = 1 if stage == 0 else stage
    if any(key.startswith("offload_") for key in config["zero_optimization"]):
        return [(stage or 3, offload_of(config))]
    return [zero for zero in ZEROS if stage in (None, zero[0])]
