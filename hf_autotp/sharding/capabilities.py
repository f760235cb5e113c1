"""What a model gets beyond sharded weights. The plan decides each capability; the run and the planner read it there."""

from collections.abc import Sequence
from dataclasses import dataclass

import transformers

# The releases on which `make test-all` has passed. Any other may have changed a built-in family's code.
TESTED_TRANSFORMERS = ("5.27.1",)


@dataclass(frozen=True)
class Capabilities:
    sequence_parallel: bool = False  # between blocks, each rank holds 1/TP of the tokens
    fused_ops: bool = False  # RMSNorm, RoPE and SwiGLU run as our kernels
    chunked_loss: bool = False  # the built-in loss never holds full logits
    equal_gradients: bool = False  # ranks compute the same gradient of a replicated weight, so none is averaged
    skips_dry_run: bool = False  # our tests have already compared it with one process


def of_model(own: Capabilities, stacks: Sequence[Capabilities]) -> Capabilities:
    """Returns a model's capabilities, from those of its outermost class and of the stacks inside it."""
    return Capabilities(
        sequence_parallel=any(stack.sequence_parallel for stack in stacks),
        fused_ops=any(stack.fused_ops for stack in stacks),
        chunked_loss=own.chunked_loss,
        equal_gradients=all(each.equal_gradients for each in (own, *stacks)),
        skips_dry_run=all(each.skips_dry_run for each in (own, *stacks)),
    )


def is_tested_release() -> bool:
    return transformers.__version__ in TESTED_TRANSFORMERS
