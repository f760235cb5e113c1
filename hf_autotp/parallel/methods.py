"""Replaces the methods of a split model that would go wrong on shards."""

import hashlib
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import MaxTimeCriteria

from hf_autotp.mesh import Group
from hf_autotp.parallel.random import first_ranks_stream

_REFUSALS = {
    "save_pretrained": "would write one rank's part of each weight. Call trainer.save_model(folder) on all ranks.",
    "push_to_hub": "would send one rank's part of each weight. Call trainer.push_to_hub() on all ranks.",
    "resize_token_embeddings": "cannot resize a split vocabulary. Call it before you make the Trainer.",
}


def guard_methods(model: Any, group: Group) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel):  # the backbone is one too
            for method in _REFUSALS:
                setattr(part, method, partial(_refuse, method))
    if hasattr(model, "generate"):
        model.generate = partial(_generate, model, group)
        model.get_compiled_call = lambda config: model.__call__  # a static cache would put collectives in CUDA graphs


def _refuse(method: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"The model is split across ranks, so {method} {_REFUSALS[method]}")


def _generate(model: Any, group: Group, *args: Any, **kwargs: Any) -> Any:
    """All ranks see the same logits, so they pick the same tokens if they have one prompt and one random state."""
    group.meet(f"generate (from inputs {_fingerprint(*args, *(kwargs[name] for name in sorted(kwargs)))})")
    settings = kwargs.get("generation_config") or model.generation_config
    watches_clock = any(isinstance(criterion, MaxTimeCriteria) for criterion in kwargs.get("stopping_criteria") or ())
    if watches_clock or kwargs.get("max_time", settings.max_time) is not None:
        raise ValueError("max_time would stop the ranks of a TP group at different tokens. Use max_new_tokens.")
    if kwargs.get("prefill_chunk_size", settings.prefill_chunk_size) is not None:
        raise ValueError("prefill_chunk_size sizes its cache for all the heads, not one rank's. Leave it out.")
    with first_ranks_stream(model.device, group):
        return type(model).generate(model, *args, **kwargs)


def _fingerprint(*inputs: Any) -> str:
    """Covers tensors and plain settings. A streamer or another object may rightly differ from rank to rank."""
    digest = hashlib.blake2s(digest_size=4)
    for value in inputs:
        if isinstance(value, Tensor):
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(value, int | float | str):
            digest.update(repr(value).encode())
    return digest.hexdigest()
