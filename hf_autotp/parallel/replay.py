"""Changes what a checkpointed layer keeps until its replay: attention's output too, and all of it on the host."""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.parallel.hooks import Hooks
from hf_autotp.parallel.offload import Offloaded
from hf_autotp.rng import generators_of

_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?")


class Replay(NamedTuple):
    """The settings of activation checkpointing that go beyond transformers'."""

    offload_activations: bool = False
    keep_attention: bool = False

    @property
    def names(self) -> list[str]:
        """Returns the user's words for those that are on."""
        return [f"autotp_{name}" for name, is_on in self._asdict().items() if is_on]

    @torch.compiler.disable
    def take_over(self, model: nn.Module, args: object) -> None:
        """Wraps the layers' checkpoints for one pass, as a pre-hook of their model."""
        calls: list[ref[_Call]] = []
        for layer in _checkpointed_layers(model) if model.training else ():
            _upstream.set_checkpoint_function(layer, _Checkpoint(_unwrapped_function_of(layer), self, calls))


PLAIN_REPLAY = Replay()


def use_replay(model: nn.Module, replay: Replay, hooks: Hooks) -> None:
    """Has the model's checkpoints follow `replay`, in place of what earlier `hooks` did. It checkpoints if none is."""
    hooks.remove_all()
    for layer in _checkpointed_layers(model):
        _upstream.set_checkpoint_function(layer, _unwrapped_function_of(layer))
    if replay == PLAIN_REPLAY:
        return
    cores = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not _checkpointed_layers(model) and cores and cores[0].supports_gradient_checkpointing:
        _upstream.enable_checkpointing(cores[0])
    if not _checkpointed_layers(model):
        raise RefusalError(f"{replay.names[0]} needs activation checkpointing, which this model lacks. Leave it out.")
    if replay.keep_attention and not any(map(_upstream.runs_sdpa, cores)):
        raise RefusalError('autotp_keep_attention needs attn_implementation="sdpa". Use that, or leave it out.')
    options = getattr(_unwrapped_function_of(_checkpointed_layers(model)[0]), "keywords", {})
    if replay.keep_attention and "context_fn" in options:
        raise RefusalError("autotp_keep_attention does not work with selective checkpointing. Keep one of the two.")
    for core in cores:  # at each call, since TRL switches checkpointing off and on again when it generates
        hooks.before(core, replay.take_over)


def _checkpointed_layers(model: nn.Module) -> list[nn.Module]:
    return [
        each for each in model.modules() if isinstance(each, GradientCheckpointingLayer) and each.gradient_checkpointing
    ]


def _unwrapped_function_of(layer: nn.Module) -> Callable[..., Any]:
    function = _upstream.checkpoint_function_of(layer)
    return function.inner if isinstance(function, _Checkpoint) else function


class _Checkpoint:
    """Stands in for the function that checkpoints a layer. `calls` are those of the pass's layers so far."""

    def __init__(self, inner: Callable[..., Any], replay: Replay, calls: list["ref[_Call]"]) -> None:
        self.inner, self.replay, self.calls = inner, replay, calls

    @torch.compiler.disable
    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and args):
            return self.inner(function, *args, **kwargs)
        call = _Call(self.replay, id(args[0]), self.calls[-1] if self.calls else None)
        self.calls.append(ref(call))
        # Where the checkpoint covers the layer's hooks, the first layer's input may be scattered. Autograd would give
        # that back from `unpack` as a plain tensor, without its values.
        offloads_input = self.replay.offload_activations and Offloaded.suits(args[0])
        with saved_tensors_hooks(call.pack, call.unpack) if offloads_input else nullcontext():
            output = self.inner(partial(call.run, function), *args, **kwargs)
        for each in call.offloaded:
            each.release()
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.inner,)  # a copy of the model is not under our hooks


class _Call:
    """What one call of a layer has kept."""

    def __init__(self, replay: Replay, input_id: int, below: "ref[_Call] | None") -> None:
        self._replay, self._input_id, self._below = replay, input_id, below
        self.offloaded: list[Offloaded] = []
        self._attention: list[tuple[list[Any], list[Tensor]]] | None = None  # each op's outputs, and the random states

    def pack(self, tensor: Tensor) -> Tensor | Offloaded:
        """Offloads the hidden states. A layer's other inputs are mostly those of all layers."""
        return self._keep(tensor) if id(tensor) == self._input_id else tensor

    def unpack(self, kept: Tensor | Offloaded) -> Tensor:
        """Gives an input to the replay, and fetches all else that this one and the next will need."""
        below = None if self._below is None else self._below()
        if isinstance(kept, Offloaded):
            for each in self.offloaded + ([] if below is None else below.offloaded):
                each.prefetch()
        return _taken(kept)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self._replay.keep_attention:
            return function(*args)
        if self._attention is not None:
            with _InPlaceOfAttention(partial(self._recall, iter(self._attention))):
                return function(*args)
        if not torch.is_grad_enabled():  # where attention leaves out what its backward pass needs
            raise RefusalError("autotp_keep_attention does not work with use_reentrant=True. Set that to False.")
        self._attention = []
        with _InPlaceOfAttention(partial(self._record, self._attention)):
            return function(*args)

    def _keep(self, value: Any) -> Any:
        if not (self._replay.offload_activations and Offloaded.suits(value)):
            return value
        self.offloaded.append(Offloaded(value))
        return self.offloaded[-1]

    def _record(self, records: list[Any], attend: Callable[[], Any], device: torch.device) -> Any:
        outputs = attend()
        kept = [self._keep(each.detach()) if isinstance(each, Tensor) else each for each in outputs]
        records.append((kept, [generator.get_state() for generator in generators_of(device)]))
        return outputs

    def _recall(self, records: Iterator[Any], attend: Callable[[], Any], device: torch.device) -> Any:
        kept, states = next(records)
        for generator, state in zip(generators_of(device), states, strict=True):  # as attention's dropout left them
            generator.set_state(state)
        return tuple(each.detach() if isinstance(each, Tensor) else _taken(each) for each in kept)


def _taken(kept: Any) -> Any:
    return kept.take() if isinstance(kept, Offloaded) else kept


class _InPlaceOfAttention(_upstream.DispatchMode):
    """Hands each of SDPA's kernels to a function. torch's selective checkpointing could not offload what it keeps."""

    def __init__(self, serve: Callable[[Callable[[], Any], torch.device], Any]) -> None:
        super().__init__()
        self._serve = serve

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(operation, *args, **(kwargs or {}))
        return self._serve(run, args[0].device) if _ATTENTION.fullmatch(operation.overloadpacket.__name__) else run()
