"""The surroundings in which TRL's constructors load and change a model."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import TrainingArguments

from hf_autotp.run.arguments import job_of, put_in_force
from hf_autotp.weights.deferring import deferring


@contextmanager
def loading_shard_by_shard(args: TrainingArguments | None) -> Iterator[None]:
    """Keeps TRL from reading any weight when it loads a named model, or DPO's reference, with its own options."""
    if args is None or (job := job_of(args)) is None:
        yield
        return
    put_in_force(job, args)  # TRL asks the arguments for the ZeRO stage, and for the first rank
    with deferring():
        yield
