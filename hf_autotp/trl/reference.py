"""Has TRL's constructors shard a reference model and the like, where they would give it to stock AutoTP."""

from functools import partial
from typing import Any

from torch import nn

from hf_autotp.engine.sharded_model import record_of
from hf_autotp.planner.terms import Method
from hf_autotp.planner.trainers import with_own_reference
from hf_autotp.training.frozen import shard_frozen_model
from hf_autotp.trl.head import add_scoring_head
from hf_autotp.trl.metrics import TrueMetrics
from hf_autotp.trl.syncing import SyncReferenceCallback


def reference_stand_ins(trainer: TrueMetrics) -> dict[str, Any]:
    """Returns what a trainer with a reference model must find in its module."""
    return {
        "add_fused_lm_head": partial(_shard_and_add_head, trainer),
        "prepare_deepspeed": partial(prepare_frozen, trainer),
        "SyncRefModelCallback": lambda ref_model, accelerator: SyncReferenceCallback(ref_model),
    }


def prepare_frozen(trainer: TrueMetrics, model: nn.Module, accelerator: object) -> nn.Module:
    """Stands in for `prepare_deepspeed`. That leaves `requires_grad` alone, and a script may train the model later."""
    is_sharded = model is getattr(trainer, "ref_model", None) and record_of(model) is not None
    return model if is_sharded else shard_frozen_model(model, trainer, freeze=False)


def with_reference(method: Method, trainer: TrueMetrics, given: nn.Module | None, is_needed: bool) -> Method:
    """Tells the planner of the reference that TRL is going to run, if any."""
    if given is not None:
        return method._replace(frozen=[given])
    return with_own_reference(method, trainer.model) if is_needed else method


def _shard_and_add_head(trainer: TrueMetrics, model: nn.Module, **options: Any) -> None:
    """Stands in for `add_fused_lm_head`, which TRL calls for the policy, sharded by then, and for the reference."""
    if model is trainer.ref_model:
        shard_frozen_model(model, trainer, freeze=False)
    add_scoring_head(model, **options)
