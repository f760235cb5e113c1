"""`autotp_size="auto"`: takes the planner's layout, and keeps the global batch."""

from typing import Any

from hf_autotp.config.normalise import Config
from hf_autotp.config.partitions import users_partitions
from hf_autotp.config.resolve import lookup
from hf_autotp.engine.partitions import loaded_dtype
from hf_autotp.mesh import Mesh, possible_tp_sizes
from hf_autotp.planner.search import ZEROS, best_of, divisors, estimates_of, shares_of, total_memory
from hf_autotp.planner.terms import Choice
from hf_autotp.training.engine_setup import install_config, start_engine_job
from hf_autotp.training.situation import hardware_at_hand, job_of, longest_row, offload_of

_SET_BY_THE_LAYOUT = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def choose_layout(model: Any, args: Any, rows: Any) -> None:
    """Writes it into `args`. All ranks must call it."""
    if model is None or isinstance(model, str):
        raise ValueError('autotp_size="auto" needs a model to plan for, and not model_init. Give a number instead.')
    mesh: Any = start_engine_job(args)  # the provisional one
    install_config(args, mesh, loaded_dtype(model))
    # The first rank decides, since the others may see other memory or other data.
    choice = mesh.each(lambda: _best_choice(model, args, rows, mesh) if mesh.rank == 0 else None, ValueError)[0]
    config = {key: value for key, value in args.deepspeed.items() if key not in _SET_BY_THE_LAYOUT}
    args.deepspeed = config | {"zero_optimization": choice.zero_optimization() | config["zero_optimization"]}
    args.autotp_size, args.activation_checkpointing = choice.tp_size, choice.checkpointing
    args.per_device_train_batch_size, args.gradient_accumulation_steps = choice.micro_batch, choice.accumulation
    if mesh.rank == 0:
        print(f'hf_autotp: autotp_size="auto" takes {choice}', flush=True)


def _best_choice(model: Any, args: Any, rows: Any, mesh: Mesh) -> Choice:
    """If none fits it is the smallest, and the forecast warns of it."""
    if not (seq_len := longest_row(args, rows)):
        raise ValueError('autotp_size="auto" cannot tell the length of the rows from this data. Set autotp_seq_len.')
    config, hardware = args.hf_deepspeed_config, hardware_at_hand(mesh)
    tp_sizes = possible_tp_sizes(divisors(hardware.gpus_per_node))
    try:
        shares = shares_of(model, tp_sizes, users_partitions(config.config))
    except ValueError as error:
        raise ValueError(f'autotp_size="auto" cannot plan for this model, so give a number. {error}') from None
    layouts = estimates_of(shares, job_of(args, mesh, config.dtype(), seq_len), hardware, _zeros(args.deepspeed))
    layouts = [each for each in layouts if each.choice.checkpointing or not args.activation_checkpointing] or layouts
    return (best_of(layouts) or min(layouts, key=total_memory)).choice


def _zeros(config: Config) -> list[tuple[int, str]]:
    """The ZeRO stages and offloads that the user's config leaves open."""
    stage, offload = lookup(config, "zero_optimization.stage"), offload_of(config)
    stage = 1 if stage == 0 else stage
    if any(key.startswith("offload_") for key in config["zero_optimization"]):
        return [(stage or 3, offload)]
    return [zero for zero in ZEROS if stage in (None, zero[0])]
