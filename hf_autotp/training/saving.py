"""Saves whole weights, and resumes from checkpoints of the same layout."""

import re
from pathlib import Path
from typing import Any

from hf_autotp.mesh import Mesh
from hf_autotp.training.base import MeshTrainer, with_engine
from hf_autotp.weights.export import whole_state_dict

_OPTIMIZER_SHARD = re.compile(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states")


class Saving(MeshTrainer):
    @with_engine
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write plain safetensors. All ranks must call it; when it returns on one, the files are complete."""
        self.accelerator.activate()
        self._mesh.meet("save the model")
        folder = self.args.output_dir if output_dir is None else output_dir
        weights = whole_state_dict(self.model, self._mesh.tp, keep=self.args.should_save)
        failure = None
        try:
            self._write(folder, weights)
        except Exception as error:  # the other ranks must hear of it, or they would wait or go on as if it were saved
            failure = error
        if reasons := [reason for reason in self._mesh.collect(failure and repr(failure)) if reason]:
            raise OSError(f"The model could not be saved to {folder}: {reasons[0]}") from failure
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _write(self, folder: str, weights: dict[str, Any]) -> None:
        guard = self.model.__dict__.pop("save_pretrained", None)  # it refuses shards, and these weights are whole
        try:
            self._save(folder, state_dict=weights)
        finally:
            if guard is not None:
                self.model.save_pretrained = guard


def check_layout(checkpoint: str, mesh: Mesh) -> None:
    """Refuse a checkpoint whose shards were cut for another mesh."""
    names = (file.name for file in Path(checkpoint).glob("global_step*/*_optim_states.pt"))
    shards = [(int(match[1]), int(match[2])) for name in names if (match := _OPTIMIZER_SHARD.search(name))]
    everywhere = {shard for on_node in mesh.collect(shards) for shard in on_node}
    if not everywhere:
        raise ValueError(
            f"{checkpoint} holds no DeepSpeed optimizer state, so training cannot resume from it. To start from its "
            "weights, load them with from_pretrained."
        )
    dp_size, tp_size = (max(ranks) + 1 for ranks in zip(*everywhere, strict=True))
    if (tp_size, dp_size) != (mesh.tp.size, mesh.dp.size):
        raise ValueError(
            f"{checkpoint} holds shards for TP {tp_size} x DP {dp_size}, but this run has TP {mesh.tp.size} x DP "
            f"{mesh.dp.size}. Resume with autotp_size={tp_size} on {tp_size * dp_size} processes, or start from its "
            "weights with from_pretrained."
        )
