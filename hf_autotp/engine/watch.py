"""Keeps watch over a model's weights while a script's code can run, so that `watched.py` sees what it does with them.

The layers, backward and the step get plain weights, since a call of `__torch_function__` takes longer than a launch.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp.engine.operations import is_library_code
from hf_autotp.engine.watched import NOTE, Note, WatchedParameter
from hf_autotp.engine.zero3 import has_partitions
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.gradients import Division, GradientSums
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.parallel.matmul.fp8 import forget_casts
from hf_autotp.parallel.vocabulary import GuardedParameter
from hf_autotp.sharding.plan import Plan

_PLAIN_CLASSES = nn.Parameter, GuardedParameter


@dataclass(eq=False, repr=False)
class Watch:
    """The watch over one model's weights."""

    names: Mapping[Tensor, str] = field(default_factory=dict)
    divisions: Mapping[Tensor, Division] = field(default_factory=dict)  # of the weights that a TP group divides
    has_lent_values: bool = False  # whether someone may change a weight without autograd's noticing
    is_in_loss: bool = False  # whether all ranks of a TP group are running the same code on the same batch
    is_training: bool = False  # whether an engine takes the gradients
    has_gradients: bool = False  # whether it holds some for its next step
    postponed: list[str] | None = None  # refusals that a front will raise on all ranks, if it is going to

    def __post_init__(self) -> None:
        self._classes = {weight: type(weight) for weight in self.names if type(weight) in _PLAIN_CLASSES}
        self._pauses = 1
        self._warnings: set[str] = set()
        for weight, kind in self._classes.items():
            vars(weight)[NOTE] = Note(self, weight, is_vocabulary=kind is GuardedParameter)
        self.resume()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()  # a copy of the model has other weights

    def pause(self, *hook_arguments: object) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._set_classes(is_watched=False)
            if self.has_lent_values:
                forget_casts()

    def resume(self, *hook_arguments: object) -> None:
        if self._pauses == 1:
            self._set_classes(is_watched=True)
        self._pauses = max(0, self._pauses - 1)

    @torch.compiler.disable
    def _set_classes(self, is_watched: bool) -> None:
        for weight, kind in self._classes.items():
            weight.__class__ = WatchedParameter if is_watched else kind

    @contextmanager
    def paused(self) -> Iterator[None]:
        with temporarily(self, is_in_loss=False):
            self.pause()
            try:
                yield
            finally:
                self.resume()

    def end(self) -> None:
        self.pause()
        for weight in self._classes:
            vars(weight).pop(NOTE, None)
        self._classes = {}

    def refuse(self, reason: str) -> None:
        if self.postponed is None or self.is_in_loss:
            raise RefusalError(reason)
        self.postponed[:] = self.postponed or [reason]

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            warnings.warn(message, stacklevel=2)


def start_watch(model: nn.Module, plan: Plan | None, gradient_sums: GradientSums, hooks: Hooks) -> Watch:
    """Watches a distributed model's weights, and adds the hooks that pause the watch while its layers run."""
    partial_sums = {weight: each for weight, each in gradient_sums.items() if each.divisor == 1}
    unwatched = _unwatched_modules(model, plan)
    watch = Watch(
        names={weight: name for name, weight in model.named_parameters()},
        divisions={**shardings_of(model), **partial_sums},
        has_lent_values=not all(is_library_code(part) for module in unwatched for part in module.modules()),
    )
    for module in unwatched:
        hooks.before(module, watch.pause, prepend=True)
        hooks.after(module, watch.resume, always_call=True)
    return watch


def _unwatched_modules(model: nn.Module, plan: Plan | None) -> list[nn.Module]:
    if (plan is None or plan.tp_size == 1) and not has_partitions(model):  # every weight is whole
        return [model]
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    modules: list[nn.Module] = [each for each in models if not set(list(each.modules())[1:]).intersection(models)]
    for stack in plan.all_stacks if plan else ():
        # A script's code may call the layers and not their stack.
        modules += [stack.model, *(stack.sequence_region if stack.capabilities.sequence_parallel else stack.layers)]
    return list(dict.fromkeys(modules))
