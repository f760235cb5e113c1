"""transformers' arguments classes, with `autotp_size`."""

from dataclasses import dataclass, field

import transformers

from hf_autotp.errors import RefusalError
from hf_autotp.run.arguments import accelerate_environment, job_of, put_in_force
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import check_shard_size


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
        metadata={"help": "Whether the split of an unproven architecture is first tried on a shrunken copy."},
    )
    autotp_seq_len: int | None = field(
        default=None,
        metadata={"help": "The tokens of the longest row, for the planner, if the data does not show it."},
    )

    def __post_init__(self) -> None:
        if self.autotp_seq_len is not None and not (isinstance(self.autotp_seq_len, int) and self.autotp_seq_len > 0):
            raise RefusalError(f"autotp_seq_len is {self.autotp_seq_len!r}. Give a whole number above 0.")
        check_shard_size(self.max_shard_size)
        if (job := job_of(self)) is None:
            super().__post_init__()
            return
        self.autotp_size = "auto" if job.is_undecided else job.mesh.tp.size
        with accelerate_environment():
            super().__post_init__()
        put_in_force(job, self)


@dataclass
class Seq2SeqTrainingArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):
    """Extends `transformers.Seq2SeqTrainingArguments` with tensor parallelism."""
