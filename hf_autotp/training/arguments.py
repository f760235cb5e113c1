"""transformers' arguments classes, with `autotp_size`."""

from copy import copy
from dataclasses import Field, dataclass, field, fields
from functools import partial
from inspect import get_annotations
from typing import Any

import transformers

from hf_autotp.errors import RefusalError
from hf_autotp.run.arguments import accelerate_environment, check_switches, job_of, put_in_force
from hf_autotp.training.loss_mean import MEANS, check_loss_mean
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import check_shard_size

_NEED_ENGINE = "autotp_fp8", "autotp_offload_activations", "autotp_keep_attention", "autotp_async_save"
_SWITCHES = *_NEED_ENGINE, "autotp_deal_experts", "autotp_keep_global_batch"


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """Extends `transformers.TrainingArguments` with tensor parallelism.

    With `autotp_size` or a DeepSpeed config, making them checks the config and joins the job's ranks, before any
    model is loaded. Afterwards `deepspeed` holds the config as it was understood, and `autotp_size` its TP size.
    """

    autotp_size: int | str | None = field(
        default=None,
        metadata={
            "help": "How many ranks share each layer. It must divide the number of processes; the quotient is the "
            "data-parallel size. 1 keeps DeepSpeed and splits nothing. auto takes the planner's layout."
        },
    )
    max_shard_size: str = field(
        default=DEFAULT_SHARD_SIZE,
        metadata={"help": "The size at which saved weights go on in another file, such as 5GB. Needs DeepSpeed."},
    )
    autotp_check: bool = field(
        default=True,
        metadata={
            "help": "Whether an untested architecture is first tried on a shrunken copy, to prove its split and tuning."
        },
    )
    autotp_seq_len: int | None = field(
        default=None,
        metadata={"help": "The tokens of the longest row, for the planner, if the data does not show it."},
    )
    loss_mean_over: str | None = field(
        default=None,
        metadata={
            "help": "What a loss of the script's own is a mean over, and so what each micro-batch is weighted by.",
            "choices": MEANS,
        },
    )
    autotp_fp8: bool = field(
        default=False,
        metadata={"help": "Whether wide layers multiply in FP8 while they are trained. Weights stay as they are."},
    )
    autotp_deal_experts: bool = field(
        default=True,
        metadata={"help": "Whether narrow experts are dealt to the ranks whole. Otherwise each is split by features."},
    )
    autotp_offload_activations: bool = field(
        default=False,
        metadata={"help": "Whether what checkpointed layers keep goes to the host. It switches checkpointing on."},
    )
    autotp_keep_attention: bool = field(
        default=False,
        metadata={"help": "Whether checkpointed layers keep attention's output. It switches checkpointing on."},
    )
    autotp_async_save: bool = field(
        default=False,
        metadata={"help": "Whether checkpoints are copied to host memory, and written while training goes on."},
    )
    autotp_keep_global_batch: bool = field(
        default=False,
        metadata={"help": "Whether the accumulation is multiplied by the TP size, for the global batch without TP."},
    )
    autotp_rates: str | None = field(
        default=None,
        metadata={"help": "The file from `hf-autotp doctor --write`, for autotp_size=auto to plan with."},
    )

    refuses_stock_trainers = True  # which ours clear

    def __init_subclass__(cls) -> None:
        """Keeps the defaults of a base after this one. A dataclass would take those that we inherit in their place."""
        super().__init_subclass__()
        for name, theirs in _hidden_fields(cls).items():
            cls.__annotations__ = {name: theirs.type, **get_annotations(cls)}
            setattr(cls, name, copy(theirs))

    def __post_init__(self) -> None:
        if any(isinstance(getattr(type(self), each.name, None), Field) for each in fields(self)):
            raise RefusalError(f"{type(self).__name__} would lose its second base's defaults. Mark it as a @dataclass.")
        check_loss_mean(self.loss_mean_over)
        if self.autotp_seq_len is not None and not (isinstance(self.autotp_seq_len, int) and self.autotp_seq_len > 0):
            raise RefusalError(f"autotp_seq_len is {self.autotp_seq_len!r}. Give a whole number above 0.")
        check_shard_size(self.max_shard_size)
        check_switches({name: getattr(self, name) for name in _SWITCHES})
        if self.autotp_rates is not None and self.autotp_size != "auto":
            raise RefusalError('autotp_rates is only for the planner. Leave it out, or set autotp_size="auto".')
        if (job := job_of(self)) is None:
            for name in filter(partial(getattr, self), _NEED_ENGINE):
                raise RefusalError(f"{name} needs the engine. Set autotp_size too, to 1 for no tensor parallelism.")
            super().__post_init__()
            return
        self.autotp_size = "auto" if job.is_undecided else job.mesh.tp.size
        with accelerate_environment():
            super().__post_init__()
        put_in_force(job, self)


def _hidden_fields(kind: type) -> dict[str, Field[Any]]:
    """Returns the fields of transformers' that only a base after ours defines anew."""
    stock = {each.name: each for each in fields(transformers.TrainingArguments)}
    place, hidden = kind.__mro__.index(TrainingArguments), dict[str, Field[Any]]()
    for base in reversed(kind.__mro__[place + 1 :]):
        own = vars(base).get("__dataclass_fields__", {})
        hidden |= {name: each for name, each in own.items() if stock.get(name, each) is not each}
    declared = {name for base in kind.__mro__[:place] for name in get_annotations(base)}
    return {name: each for name, each in hidden.items() if name not in declared}


@dataclass
class Seq2SeqTrainingArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):
    """Extends `transformers.Seq2SeqTrainingArguments` with tensor parallelism."""
