"""What a model gets beyond its sharded blocks. The plan decides each; the run and the planner read it there."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class Extra(Enum):
    """Something that a model can do without, and so loses if the dry run refutes it. Each may build on those above."""

    FURTHER_SHARDS = "split mixers, indexed attention, unusual experts or further embeddings"
    TOWERS = "a split vision tower"
    SEQUENCE_PARALLEL = "sequence parallelism"
    EXPERT_PARALLEL = "dealt experts"
    FUSED_OPS = "fused ops"
    CHUNKED_LOSS = "the chunked loss"


Extras = frozenset[Extra]
ALL_EXTRAS = frozenset(Extra)


@dataclass(frozen=True)
class Capabilities:
    sequence_parallel: bool = False  # between blocks, each rank holds 1/TP of the tokens
    chunked_loss: bool = False  # the model's own loss never holds full logits
    equal_gradients: bool = False  # ranks compute the same gradient of a replicated weight, so none is averaged
    skips_dry_run: bool = False  # our tests have already compared it with one process


def of_model(own: Capabilities, stacks: Sequence[Capabilities]) -> Capabilities:
    """Returns a model's capabilities, from those of its outermost class and of the stacks inside it."""
    return Capabilities(
        sequence_parallel=any(stack.sequence_parallel for stack in stacks),
        chunked_loss=own.chunked_loss,
        equal_gradients=all(each.equal_gradients for each in (own, *stacks)),
        skips_dry_run=all(each.skips_dry_run for each in (own, *stacks)),
    )


def describe(capabilities: Capabilities, fused_ops: Sequence[str]) -> str:
    """Returns the line that tells a user what a model gets."""
    sequence, loss = ("on" if flag else "off" for flag in (capabilities.sequence_parallel, capabilities.chunked_loss))
    return (
        f"sequence parallelism is {sequence}, the chunked loss is {loss}, fused ops: {', '.join(fused_ops) or 'none'}"
    )
