"""Shards a second, frozen model beside a trainer's own: a teacher, a reference or a reward model."""

from typing import TypeVar

import transformers
from torch import nn

from hf_autotp.errors import RefusalError
from hf_autotp.training.state import MeshTrainer

Model = TypeVar("Model", bound=nn.Module)


def shard_frozen_model(model: Model, trainer: transformers.Trainer, *, freeze: bool = True) -> Model:
    """Freezes `model`, and shards it in place over the trainer's ranks, by its own plan. All ranks must call it.

    It gets the trainer's type and, under ZeRO-3, is partitioned too. It then gives whole outputs when all ranks call it
    together. Without DeepSpeed the model only moves to the device, so a script also runs in one process.

    Args:
        model: Any model that the trainer could train. From `load_model`, each rank reads only its own part.
        trainer: One whose constructor has run, at least up to the end of `super().__init__`.
        freeze: Whether to clear `requires_grad`. Without that, call the model under `torch.no_grad()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {model!r}. Load it first, with hf_autotp.load_model(name, args).")
    if not (isinstance(trainer, MeshTrainer) and hasattr(trainer, "accelerator")):
        raise TypeError("shard_frozen_model needs a trainer of hf_autotp's. In a subclass, call it after __init__.")
    if trainer.model is not None and not set(model.parameters()).isdisjoint(trainer.model.parameters()):
        raise RefusalError("The frozen model shares weights with the one that is trained. Load a second copy.")
    if freeze:
        model.requires_grad_(False)
    if not trainer._autotp.uses_engine:
        return model.eval().to(trainer.args.device)
    with trainer._autotp.forecast.explaining():
        trainer._autotp.job.distribute_frozen(model.eval())
    return model
