"""Saves a model as plain files that `from_pretrained` loads, however it is split."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import transformers
from torch import Tensor
from transformers.utils.logging import set_tqdm_hook

from hf_autotp.overrides import temporarily
from hf_autotp.training.base import MeshTrainer, with_engine
from hf_autotp.weights.export import WholeWeights, can_stream, whole_state_dict
from hf_autotp.weights.files import DEFAULT_SHARD_SIZE, check_shard_size, replacing_model, write_weights


class Saving(MeshTrainer):
    @with_engine
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write plain safetensors. All ranks must call it; when it returns on one, the files are complete."""
        self.accelerator.activate()
        self._mesh.meet("save the model")
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        # A subclass's own _save expects the whole state dict.
        streams = can_stream(self.model) and type(self)._save is transformers.Trainer._save
        self._mesh.each(
            partial(self._stream_model if streams else self._write_whole_model, folder),
            lambda reason: OSError(f"The model could not be saved to {folder}: {reason}"),
        )
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _stream_model(self, folder: Path) -> None:
        if not any(self._mesh.tp.collect(self.args.should_save)):
            return
        weights = WholeWeights(self.model)
        tensors = weights.gather()
        try:
            if self.args.should_save:
                with replacing_model(folder, self._mesh.rank) as scratch:
                    with _without_progress_bars():  # it would announce that no weights were written
                        self._write(scratch, weights={})
                    write_weights(scratch, weights.outline, tensors, self._max_shard_size)
        finally:
            deque(tensors, maxlen=0)  # the other ranks, and a writer that has failed, still take part in each gather

    def _write_whole_model(self, folder: Path) -> None:
        weights = whole_state_dict(self.model, self._mesh.tp, keep=self.args.should_save)
        if self.args.should_save:
            with replacing_model(folder, self._mesh.rank) as scratch:
                self._write(scratch, weights)

    def _write(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """Has transformers write `weights`, the configs and the tokenizer."""
        unguarded = {}  # the guard refuses shards, and these weights are whole
        if isinstance(self.model, transformers.PreTrainedModel):
            options = {"max_shard_size": self._max_shard_size} if can_stream(self.model) else {}
            unguarded["save_pretrained"] = partial(type(self.model).save_pretrained, self.model, **options)
        with temporarily(self.model, **unguarded):
            self._save(str(folder), state_dict=weights)

    @property
    def _max_shard_size(self) -> int | str:
        return check_shard_size(getattr(self.args, "max_shard_size", DEFAULT_SHARD_SIZE))


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    earlier = set_tqdm_hook(lambda make_bar, args, options: make_bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(earlier)
