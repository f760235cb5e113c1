"""Saves a model as the plain files that `from_pretrained` or PEFT loads, however its weights are divided."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_autotp.compressed import Compressed
from hf_autotp.engine.guards import library_models_in
from hf_autotp.engine.watched import is_part
from hf_autotp.engine.zero3 import has_partitions
from hf_autotp.errors import RefusalError
from hf_autotp.four_bit.record import write_quantization
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.sharding.peft import saves_adapters
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import (
    Put,
    check_shard_size,
    put_on_disk,
    replacing_model,
    without_progress_bars,
    write_weights,
)
from hf_autotp.weights.gathering import (
    FullWeights,
    adapter_names,
    can_stream,
    full_shape_of,
    full_state_dict,
    holders_of,
)


@dataclass
class ModelSaver:
    model: PreTrainedModel
    mesh: Mesh
    is_writer: bool
    write_files: Callable[[Path, dict[str, Tensor]], None]  # through `save_pretrained`, with the weights that it gets
    max_shard_size: int | str
    needs_all_weights: bool = False  # whether `write_files` does
    put_later: Put | None = None  # takes the weights' bytes, for a checkpoint that is written and synced afterwards

    def save(self, folder: Path) -> None:
        """Saves the full model. All ranks must call it. When it returns on one, the files are complete."""
        self.mesh.barrier("save the model")
        if not saves_adapters(self.model) and any(isinstance(each, Compressed) for each in self.model.parameters()):
            raise RefusalError(
                "A split 4-bit model cannot be saved without an adapter. Save the model that PEFT gave, and for whole "
                "weights run: hf-autotp export --merge FOLDER OUT"
            )
        streams = can_stream(self.model) and not self.needs_all_weights
        self.mesh.run_on_all(
            partial(self._stream if streams else self._write_at_once, folder),
            lambda reason: OSError(f"The model could not be saved to {folder}: {reason}"),
        )

    def _stream(self, folder: Path) -> None:
        if not any(holders_of(self.model, self.mesh).all_gather(self.is_writer)):
            return
        weights = FullWeights(self.model)
        tensors = weights.gather()
        try:
            if self.is_writer:
                with self._scratch(folder) as scratch:
                    with without_progress_bars("Writing model shards"):  # it would announce that there are none
                        self._write(scratch, weights={})
                    write_weights(scratch, weights.outline, tensors, self.max_shard_size, self.put_later or put_on_disk)
        finally:
            deque(tensors, maxlen=0)  # the other ranks, and a writer that has failed, still take part in each gather

    def _write_at_once(self, folder: Path) -> None:
        names = None if self.needs_all_weights else self.mesh.broadcast(lambda: adapter_names(self.model))
        weights = full_state_dict(self.model, self.mesh, keep=self.is_writer, names=names)
        if self.is_writer:
            with self._scratch(folder) as scratch:
                self._write(scratch, weights)

    def _scratch(self, folder: Path) -> AbstractContextManager[Path]:
        if self.put_later is None:
            return replacing_model(folder, self.mesh.rank)
        folder.mkdir(parents=True, exist_ok=True)
        return nullcontext(folder)

    def _write(self, folder: Path, weights: dict[str, Tensor]) -> None:
        own_method = {}  # in place of the one that would come here again
        if hasattr(type(self.model), "save_pretrained"):
            options = {"max_shard_size": self.max_shard_size} if can_stream(self.model) else {}
            own_method["save_pretrained"] = partial(type(self.model).save_pretrained, self.model, **options)
        with temporarily(self.model, **own_method):
            self.write_files(folder, weights)
        write_quantization(self.model, folder)


def serve_save_pretrained(model: nn.Module, mesh: Mesh) -> None:
    """Has `save_pretrained` write full weights, or gives its own back to a model that is no longer partitioned."""
    for part in library_models_in(model):
        if mesh.tp.size > 1 or has_partitions(model):
            vars(part)["save_pretrained"] = partial(_save_pretrained, part, mesh)
        elif getattr(vars(part).get("save_pretrained"), "func", None) is _save_pretrained:
            del vars(part)["save_pretrained"]


def _save_pretrained(model: Any, mesh: Mesh, *args: Any, **kwargs: Any) -> None:
    """Saves on all ranks as `save_model` does. A rank that brings a full state dict needs no other."""
    save = partial(type(model).save_pretrained, model)
    options = _by_name(save, args, kwargs)
    folder, given = Path(options.pop("save_directory")), options.pop("state_dict", None)
    is_main = options.pop("is_main_process", True)
    if options.get("push_to_hub"):
        raise RefusalError("The model is split across ranks. Save it without push_to_hub, and upload the folder.")
    if given is not None and not _holds_shards(model, given):
        if is_main:  # it cannot know who else calls, so it writes for itself, and may read the files afterwards
            with replacing_model(folder, mesh.rank) as scratch, _as_writer(model):
                save(scratch, state_dict=given, **options)
        return

    def write_files(scratch: Path, weights: dict[str, Tensor]) -> None:
        kept = weights if given is None else {name: weights[name] for name in given}
        save(scratch, state_dict=kept, **options)

    limit = check_shard_size(options.get("max_shard_size", DEFAULT_SHARD_SIZE))
    needs_all_weights = (
        given is not None or options.get("variant") is not None or not options.get("save_original_format", True)
    )
    ModelSaver(model, mesh, mesh.rank == 0, write_files, limit, needs_all_weights).save(folder)


def _as_writer(model: nn.Module) -> AbstractContextManager[None]:
    """Keeps transformers from leaving the files to the job's first rank."""
    if not isinstance(model, PreTrainedModel):
        return nullcontext()
    return temporarily(model, should_save_on_this_rank=lambda is_main_process: True)


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(signature(function).parameters, args, strict=False)) | kwargs


def _holds_shards(model: nn.Module, state_dict: Mapping[str, Tensor]) -> bool:
    """Tells whether a state dict has this rank's own parts of the weights, and refuses one with other shards."""
    own, shardings = model.state_dict(keep_vars=True), shardings_of(model)
    fits = (name not in own or each.shape == full_shape_of(own[name], shardings) for name, each in state_dict.items())
    if all(fits) and not any(map(is_part, state_dict.values())):
        return False
    for name, tensor in state_dict.items():
        if name not in own or tensor.data_ptr() != own[name].data_ptr():
            raise RefusalError(
                f"The state_dict for save_pretrained holds shards, and its {name} is not the model's own. Take it from "
                "accelerator.get_state_dict(model) or hf_autotp.full_weights(model), on all ranks."
            )
    return True
