"""Lends a script full weights and gradients, and writes its changes back, on any layout and at any ZeRO stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.compressed import UNCHANGEABLE, Compressed
from hf_autotp.engine.sharded_model import ShardedModel, record_around
from hf_autotp.engine.updater import Updater
from hf_autotp.engine.zero3 import set_partition
from hf_autotp.errors import RefusalError
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.weights.gathering import full_shape_of, own_shard

Device = torch.device | str | None


@contextmanager
def full_weights(
    model: nn.Module, *patterns: str, device: Device = None, write_back: bool = True
) -> Iterator[dict[str, Tensor]]:
    """Gives a model's full weights by name, and writes the changes back. All ranks must call it.

    A weight that is being trained comes as its fp32 master copy. If the ranks make different changes, the first rank's
    count. A model that is not distributed gives its own weights, so a script also runs in one process.

    Args:
        model: A model, a part of one, or a loop's engine.
        patterns: Names of weights, in which `*` stands for any text. Without any, all weights are held at once.
        device: Where to keep them; by default on the rank's device.
        write_back: Whether the block may change them. Without it, they are copies that the script may keep.
    """
    weights, sharded = _select(model, patterns), record_around(model)
    if sharded is None:
        yield from _lend_own({name: weight.detach() for name, weight in weights.items()}, device, write_back)
        return
    sharded.mesh.barrier("gather full weights")
    with sharded.watch.paused():
        lender = _Lender(sharded)
        lent = {name: lender.read_weight(weight).to(device) for name, weight in weights.items()}
    yield lent
    if write_back:
        sharded.mesh.barrier("write full weights back")
        with sharded.watch.paused():
            for name, weight in weights.items():
                lender.write_weight(weight, lent[name])
            lender.finish_writing()


@contextmanager
def full_gradients(
    model: nn.Module, *patterns: str, device: Device = None, write_back: bool = True
) -> Iterator[dict[str, Tensor]]:
    """Gives the step's full gradients by their weights' names, and writes the changes back. All ranks must call it.

    Call it in `on_pre_optimizer_step`, where they are clipped as in one process, or in a loop between a step's last
    `backward` and its `step`, where they are not yet. A weight with no gradient is left out. The arguments are those
    of `full_weights`.
    """
    weights, sharded = _select(model, patterns), record_around(model)
    if sharded is None:
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        yield from _lend_own(gradients, device, write_back)
        return
    if (updater := sharded.updater) is None or not updater.is_due:
        raise RefusalError(
            "full_gradients needs a step's complete gradients. Call it in on_pre_optimizer_step, or in a loop after "
            "the step's last engine.backward, when engine.is_gradient_accumulation_boundary() is true."
        )
    sharded.mesh.barrier("gather full gradients")
    with sharded.watch.paused():
        lender, used = _Lender(sharded), updater.reduce()
        weights, divisor = {name: each for name, each in weights.items() if each in used}, updater.gradient_divisor()
        lent = {name: (lender.read_gradient(updater, each) / divisor).to(device) for name, each in weights.items()}
    yield lent
    if write_back:
        sharded.mesh.barrier("write full gradients back")
        with sharded.watch.paused():
            for name, weight in weights.items():
                lender.write_gradient(updater, weight, lent[name] * divisor)
            updater.note_changed_gradients()


class _Lender:
    """Moves one tensor at a time between its full form and the ranks' parts."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._mesh, self._shardings, self._engine = sharded.mesh, sharded.shardings, sharded.engine
        self._updater = sharded.updater
        if self._updater is not None:
            self._updater.take_edits()

    def read_weight(self, weight: Tensor) -> Tensor:
        if self._updater is not None and weight in self._updater.buffers.fragments:
            return self._joined(self._updater, weight, self._updater.buffers.master(weight))
        return self._gathered(weight, own_shard(weight).clone())

    def read_gradient(self, updater: Updater, weight: Tensor) -> Tensor:
        return self._joined(updater, weight, updater.buffers.gradient(weight))

    def write_weight(self, weight: Tensor, full: Tensor) -> None:
        shard = self._cut(weight, full)
        if isinstance(weight, Compressed):
            if any(self._mesh.any([not torch.equal(shard, weight.to(shard.dtype))])):
                raise RefusalError(UNCHANGEABLE)
            return
        if self._updater is not None and (fragment := self._updater.buffers.fragments.get(weight)) is not None:
            self._updater.buffers.master(weight).copy_(shard.flatten()[fragment.in_shard])
        if _upstream.is_partitioned(weight):
            set_partition(weight, shard)
        if weight.numel():
            weight.detach().copy_(shard)

    def write_gradient(self, updater: Updater, weight: Tensor, full: Tensor) -> None:
        own = self._cut(weight, full).flatten()[updater.buffers.fragments[weight].in_shard]
        updater.buffers.set_gradient(weight, own)

    def finish_writing(self) -> None:
        if self._engine is not None and self._engine.zero_optimization_stage() == 3 and self._updater is not None:
            self._engine.optimizer.invalidate_secondary_tensor()  # hpZ's copies

    def _joined(self, updater: Updater, weight: Tensor, fragment: Tensor) -> Tensor:
        shard = torch.zeros(_upstream.shape_of(weight), dtype=torch.float32, device=self._mesh.device)
        shard.view(-1)[updater.buffers.fragments[weight].in_shard] = fragment
        return self._gathered(weight, all_reduce(shard, self._mesh.dp))

    def _gathered(self, weight: Tensor, shard: Tensor) -> Tensor:
        if weight in self._shardings:
            return self._shardings[weight].gather(shard)
        if (tp := self._mesh.tp).size > 1:  # the copies' masters and gradients may differ in their last bits
            dist.broadcast(shard, tp.ranks[0], group=tp.device_group)
        return shard

    def _cut(self, weight: Tensor, full: Tensor) -> Tensor:
        if full.shape != (shape := full_shape_of(weight, self._shardings)):
            raise RefusalError(
                f"A tensor of the shape {shape} was replaced by one of {tuple(full.shape)}. Keep its shape."
            )
        full = full.detach().to(self._mesh.device, _wide(weight), copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(full, src=0)
        return self._shardings[weight].spec.cut(full, self._mesh.tp.rank) if weight in self._shardings else full


def _wide(weight: Tensor) -> torch.dtype:
    return torch.float32 if weight.is_floating_point() else weight.dtype


def _select(model: nn.Module, patterns: tuple[str, ...]) -> dict[str, Tensor]:
    model = model.module if isinstance(model, DeepSpeedEngine) else model
    named = dict(model.named_parameters(remove_duplicate=not patterns))  # a tied weight goes by either name
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(fnmatchcase(name, pattern) for name in named):
            raise RefusalError(
                f"{pattern!r} matches no weight's name. Give names such as {next(iter(named))!r} or '*.bias'."
            )
    chosen = [name for name in named if not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)]
    first_names = {named[name]: name for name in reversed(chosen)}
    return {name: named[name] for name in chosen if first_names[named[name]] == name}


def _lend_own(tensors: dict[str, Tensor], device: Device, write_back: bool) -> Iterator[dict[str, Tensor]]:
    lent = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
    yield lent
    for name, tensor in tensors.items() if write_back else ():
        tensor.copy_(lent[name])
