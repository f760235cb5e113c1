"""Has a language model compute its own loss a chunk of tokens at a time, without ever holding the logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.deferred_logits import DeferredLogits
from hf_autotp.parallel.loss import Scoring, score_tokens
from hf_autotp.parallel.scattered import feeding_head, whole
from hf_autotp.parallel.vocabulary import VocabParallelHead, require_in_vocabulary
from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.peft import layers_behind, without_adapters
from hf_autotp.sharding.plan import Plan
from hf_autotp.sharding.vocabulary import has_plain_head

_ALONE = Group(range(1), 0)


class Deferral:
    """The record of a model's calls inside `chunked_loss`."""

    def __init__(self, hits: list[Tensor] | None) -> None:
        self.hits = hits
        self.has_scored = False
        self.read_by: str | None = None  # the operation for which the logits were computed after all
        self.is_open = True
        self.calls = WeakSet[_HeadCall]()  # whose logits someone still holds


@contextmanager
def chunked_loss(model: nn.Module, plan: Plan, hits: list[Tensor] | None = None) -> Iterator[Deferral]:
    """Defers the logits of the calls inside, whose outputs then hold an empty tensor in their place.

    A model that lacks the capability is left as it is. So is one that has since been given a forward, a loss function
    or head hooks of its own, which may hand the logits to a kernel.

    Args:
        hits: A list that gets, for each cross-entropy, whether each target was the likeliest token: [T].
    """
    core, deferral = without_adapters(model), Deferral(hits)
    with ExitStack() as stack:
        if plan.capabilities.chunked_loss and (heads := _deferrable_heads(core)):
            pending: list[_HeadCall] = []
            for head in heads:
                stack.enter_context(temporarily(head, forward=partial(_run_head, head, deferral, pending)))
            # This hook comes after ZeRO-3's, which would look into the logits. PEFT skips the model's own hooks.
            stack.enter_context(core.get_output_embeddings().register_forward_hook(partial(_defer, pending)))
            forward = update_wrapper(partial(_without_logits, core.forward), core.forward)  # hooks read its signature
            stack.enter_context(temporarily(core, forward=forward))
            if isinstance(heads[0], VocabParallelHead) and is_unpatched(type(core).forward):
                stack.enter_context(feeding_head())
        try:
            yield deferral
        finally:
            deferral.is_open = False


def _deferrable_heads(model: PreTrainedModel) -> list[Any]:
    """Returns the layers that may compute the logits. With PEFT's modules_to_save there is one for each adapter."""
    # Not `model.loss_function`, which warns if the model computes its loss in another way.
    loss = vars(model).get("_loss_function") or loss_utils.LOSS_MAPPING.get(getattr(model, "loss_type", None))
    if not all(map(is_unpatched, filter(None, [vars(model).get("forward"), loss, loss_utils.fixed_cross_entropy]))):
        return []
    if not functional.cross_entropy.__module__.startswith("torch."):
        return []
    slot = model.get_output_embeddings()
    heads = layers_behind(slot, dim=0)
    if hasattr(slot, "lora_A") or any(map(_upstream.hooks_of, slot.modules())):
        return []
    if any("forward" in vars(head) for head in heads):
        return []
    if not (all(isinstance(head, VocabParallelHead) for head in heads) or has_plain_head(model)):
        return []
    # Under ZeRO-3, the hooks of a module around the head would look into the logits.
    return heads if slot in model.children() or not _upstream.is_partitioned(heads[0].weight) else []


class _HeadCall:
    """A call of a head that has been put off. Its module is called again later, so that ZeRO-3 gathers the weight."""

    def __init__(self, head: Any, hidden: Tensor, deferral: Deferral) -> None:
        self.head, self.hidden, self.deferral = head, hidden, deferral
        self.is_sharded = isinstance(head, VocabParallelHead)
        self.vocabulary = head.spec.total if self.is_sharded else _upstream.shape_of(head.weight)[0]
        deferral.calls.add(self)

    def logits(self, hidden: Tensor, operation: str) -> Tensor:
        self._require_open()
        if self.is_sharded:
            self.head.group.barrier("compute the whole logits")
        self.deferral.read_by = operation
        return self.head(hidden, partial(type(self.head).forward, self.head))

    def losses(self, hidden: Tensor, scoring: Scoring) -> Tensor:
        self._require_open()
        require_in_vocabulary(scoring.targets, self.vocabulary, "labels")
        self.deferral.has_scored = True
        return self.head(hidden, partial(self._score, scoring))

    def _score(self, scoring: Scoring, hidden: Tensor) -> Tensor:
        hits = self.deferral.hits
        scoring = scoring._replace(with_statistics=hits is not None)
        if self.is_sharded:
            losses, statistics = VocabParallelHead.forward(self.head, hidden, scoring)
        else:
            with _upstream.disable_torch_function():
                losses, statistics = score_tokens(hidden, self.head.weight, self.head.bias, scoring, _ALONE)
        if hits is not None:
            hits.append(statistics.is_likeliest)
        return losses

    def _require_open(self) -> None:
        if not self.deferral.is_open:
            raise RefusalError(
                "The model has kept its logits beyond its forward pass, but they were left out for the chunked loss. "
                "Keep `logits.detach()` instead, which computes them."
            )


@torch.compiler.disable
def _run_head(
    head: Any,
    deferral: Deferral,
    pending: list[_HeadCall],
    hidden: Tensor,
    work: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Stands in for a head's forward. It puts the model's own call off, and does the `work` of a later one."""
    if work is not None:
        return work(hidden)
    if isinstance(head, VocabParallelHead):
        head.was_called = True
    pending.append(_HeadCall(head, hidden, deferral))
    return _no_logits(hidden)


@torch.compiler.disable
def _defer(pending: list[_HeadCall], slot: nn.Module, args: object, output: Tensor) -> Tensor | None:
    if not pending:
        return None
    call = pending.pop()
    return DeferredLogits.of(call, call.hidden, call.vocabulary)


def _without_logits(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _drop_logits(forward(*args, **kwargs))


@torch.compiler.disable
def _drop_logits(outputs: Any) -> Any:
    if isinstance(outputs, DeferredLogits):
        return _no_logits(outputs.recipe.hidden) if outputs.computed is None else outputs.computed
    if isinstance(outputs, Tensor):
        return whole(outputs)
    if type(outputs) in (tuple, list):
        return type(outputs)(map(_drop_logits, outputs))
    if isinstance(outputs, dict):
        for key, value in list(outputs.items()):
            outputs[key] = _drop_logits(value)
    return outputs


def _no_logits(hidden: Tensor) -> Tensor:
    return hidden.new_empty(*hidden.shape[:-1], 0)  # so that nothing can mistake it for logits
