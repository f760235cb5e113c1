"""`save_model`, for a model that may be split or partitioned."""

from pathlib import Path

import transformers

from hf_autotp.training.base import MeshTrainer, with_engine
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import check_shard_size
from hf_autotp.weights.saving import ModelSaver


class Saving(MeshTrainer):
    @with_engine
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write plain safetensors. All ranks must call it; when it returns on one, the files are complete."""
        self.accelerator.activate()
        saver = ModelSaver(
            self.model,
            self._mesh,
            is_writer=self.args.should_save,
            write_files=lambda folder, weights: self._save(str(folder), state_dict=weights),
            max_shard_size=check_shard_size(getattr(self.args, "max_shard_size", DEFAULT_SHARD_SIZE)),
            needs_all_weights=type(self)._save is not transformers.Trainer._save,
        )
        saver.save(Path(self.args.output_dir if output_dir is None else output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
