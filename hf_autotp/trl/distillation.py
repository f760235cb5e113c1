"""On-policy distillation, whose divergence is computed over the two sharded heads."""

from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

import torch
import trl
from torch import Tensor, nn

from hf_autotp.callbacks import ThroughputCallback
from hf_autotp.errors import RefusalError
from hf_autotp.kernels.variants import Divergence
from hf_autotp.parallel.divergence import Teaching
from hf_autotp.parallel.vocabulary import VocabParallelHead, call_deferred, deferring_logits, heads_in
from hf_autotp.planner.terms import Method
from hf_autotp.training.state import with_engine
from hf_autotp.trl import _upstream
from hf_autotp.trl.head import logit_transform, refuse_padded_vocabulary
from hf_autotp.trl.metrics import Sizes
from hf_autotp.trl.online import Online, OnlineRunState, loss_mask_of
from hf_autotp.trl.reference import prepare_frozen
from hf_autotp.weights.gathering import own_shard


class DistillationTrainer(Online, trl.DistillationTrainer):
    """A `trl.DistillationTrainer` that shards the student and its teachers over `args.autotp_size` ranks.

    All ranks must call its methods. Its `accelerator` counts and gathers replicas.
    """

    @wraps(trl.DistillationTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, teacher_model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        run = self._autotp = OnlineRunState(self, partial(_sizes_of, self), "distillation_trainer")
        teachers = teacher_model.values() if isinstance(teacher_model, dict) else [teacher_model]
        distinct = [each for each in dict.fromkeys(teachers) if each is not None]
        run.method = lambda: Method(
            distinct, holds_cache=not self.args.use_vllm, completion_len=self.args.max_completion_length
        )
        with run.building(args, {"prepare_deepspeed": partial(_prepare_teacher, self)}):
            super().__init__(model, teacher_model, args, *others, **options)

    @with_engine
    def _get_last_hidden_state(self, model: nn.Module, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ThroughputCallback):
                callback.count_pass(model, input_ids)
        for head in _heads_of(model):
            head.was_called = True  # in this pass or after it, by `_diverge`, which knows that it has a shard
        return super()._get_last_hidden_state(model, input_ids, *args, **kwargs)

    @with_engine
    def _compute_loss(self, student: Any, *args: Any, **kwargs: Any) -> Any:
        if not _heads_of(student):
            return super()._compute_loss(student, *args, **kwargs)
        with _upstream.diverging_by(partial(_diverge, student.get_output_embeddings())):
            return super()._compute_loss(student, *args, **kwargs)


def _prepare_teacher(trainer: DistillationTrainer, teacher: nn.Module, accelerator: object) -> nn.Module:
    heads = _heads_of(prepare_frozen(trainer, teacher, accelerator))
    if bool(heads) != bool(_heads_of(trainer.model)):
        raise RefusalError("Only one of the student's and the teacher's heads can be split. Set autotp_size=1.")
    if any(head.adapt is not None for head in heads):
        raise RefusalError("The teacher's head has trainable_token_indices. Merge its adapter first.")
    return teacher


def _heads_of(model: Any) -> list[VocabParallelHead]:
    return heads_in(model.get_output_embeddings())


@torch.compiler.disable
def _diverge(
    slot: nn.Module,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teachers_hidden: Tensor,
    teachers_weight: Tensor,
    teachers_bias: Tensor | None,
    beta: float,
    temperature: float,
    scale: float,
    cap: float | None,
    teachers_scale: float,
    teachers_cap: float | None,
    vocab_size: int | None,
) -> tuple[Tensor, Tensor]:
    """Takes and gives what TRL's `ChunkedDivergenceFunction` does. `slot` is the student's head, or PEFT's wrapper."""
    heads = heads_in(slot)
    refuse_padded_vocabulary(vocab_size, heads[0])
    transforms = logit_transform(scale, cap, temperature), logit_transform(teachers_scale, teachers_cap, temperature)
    teaching = Teaching(
        Divergence(beta, *transforms),
        teachers_hidden.to(teachers_weight.dtype),
        own_shard(teachers_weight).as_subclass(Tensor),  # without the guard against a product with a shard
        None if teachers_bias is None else own_shard(teachers_bias),
    )
    with deferring_logits(heads):
        slot(hidden)
    return call_deferred(heads, teaching)


def _sizes_of(trainer: DistillationTrainer, inputs: Mapping[str, Any]) -> Sizes:
    """Returns what each of a micro-batch's metrics is a mean over."""
    by_row = loss_mask_of(inputs).sum(1).tolist()
    sizes = {"entropy": sum(by_row)}
    for teacher in trainer.teacher_models if "teacher_id" in inputs else ():
        own = (tokens for tokens, each in zip(by_row, inputs["teacher_id"], strict=True) if each == teacher)
        sizes |= {f"teacher/{teacher}/jsd": sum(own), f"teacher/{teacher}/token_frac": sum(by_row)}
    return sizes
