"""Replaces the methods of a sharded or partitioned model that would go wrong on shards."""

import hashlib
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.generation import MaxTimeCriteria

from hf_autotp.engine.zero3 import has_partitions
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.rng import first_ranks_rng
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.survey import inner_models

_MERGE = "has no whole weights. Call trainer.save_model(folder), then run: hf-autotp export --merge folder OUT"
_ADD = "would add layers that are not. Call it before you make the Trainer, or save the model and load it anew."
_REFUSALS = {
    "push_to_hub": "would send one rank's part of each weight. Call trainer.push_to_hub() on all ranks.",
    "resize_token_embeddings": "cannot resize a split vocabulary. Call it before you make the Trainer.",
    **dict.fromkeys(["merge_and_unload", "merge_adapter", "unload"], _MERGE),
    **dict.fromkeys(["add_adapter", "load_adapter"], _ADD),
}


def guard_methods(model: nn.Module, mesh: Mesh) -> None:
    """Guards a model's methods, or takes the guards off one that was partitioned and is no longer."""
    guards: dict[tuple[nn.Module, str], Any] = {}
    for part in library_models_in(model):
        guards |= {(part, method): partial(_refuse, method) for method in _REFUSALS if hasattr(part, method)}
    for core in map(without_adapters, inner_models(model)):
        if hasattr(type(core), "generate"):
            guards[core, "generate"] = partial(_generate, core, mesh)
            guards[core, "get_compiled_call"] = partial(_uncompiled_call, core)
    if has_partitions(model):
        vars(model)["__deepcopy__"] = _refuse_copy
    else:
        vars(model).pop("__deepcopy__", None)
    is_sharded = mesh.tp.size > 1 or has_partitions(model)
    for (part, method), guard in guards.items():
        if is_sharded:
            setattr(part, method, guard)
        elif getattr(vars(part).get(method), "func", None) is guard.func:
            delattr(part, method)


def library_models_in(model: nn.Module) -> list[nn.Module]:
    """Returns transformers' and PEFT's models in `model`. A backbone is one too."""
    backbones = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    return list(dict.fromkeys([*inner_models(model), *backbones]))


def _refuse(method: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"The model is split across ranks, so {method} {_REFUSALS[method]}")


def _refuse_copy(memo: dict[int, Any]) -> NoReturn:
    raise RefusalError(
        "A model cannot be copied under ZeRO-3, which holds its weights. Keep what hf_autotp.full_weights(model, "
        "write_back=False) gives, or copy the model before you make the Trainer."
    )


def _uncompiled_call(model: PreTrainedModel, config: object) -> Any:
    """Keeps `generate` from compiling the model, since a static cache would put collectives in CUDA graphs."""
    return model.__call__


def _generate(model: Any, mesh: Mesh, *args: Any, **kwargs: Any) -> Any:
    """Generates with one prompt and one random state on all ranks, which see the same logits and so pick alike."""
    group = mesh.tp
    group.barrier(f"generate (from inputs {fingerprint(args, kwargs)})")
    # Replicas that share their weights may have different prompts, but must run until the last one is done.
    if mesh.dp.size > 1 and has_partitions(model):
        mesh.dp.barrier("generate")
        kwargs["synced_gpus"] = True
    else:
        kwargs.setdefault("synced_gpus", False)
    settings = kwargs.get("generation_config") or model.generation_config
    watches_clock = any(isinstance(criterion, MaxTimeCriteria) for criterion in kwargs.get("stopping_criteria") or ())
    if watches_clock or kwargs.get("max_time", settings.max_time) is not None:
        raise RefusalError("max_time would stop the ranks of a TP group at different tokens. Use max_new_tokens.")
    if kwargs.get("prefill_chunk_size", settings.prefill_chunk_size) is not None:
        raise RefusalError("prefill_chunk_size sizes its cache for all the heads, not one rank's. Leave it out.")
    with first_ranks_rng(model.device, group):
        return type(model).generate(model, *args, **kwargs)


def fingerprint(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Covers tensors and plain settings. A streamer or another object may rightly differ from rank to rank."""
    digest = hashlib.blake2s(digest_size=4)
    for value in (*args, *(kwargs[name] for name in sorted(kwargs))):
        if isinstance(value, Tensor):
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(value, int | float | str):
            digest.update(repr(value).encode())
    return digest.hexdigest()
