"""axolotl's trainer with tensor parallelism."""

from typing import Any

import torch
import transformers
from axolotl.core.trainers import AxolotlTrainer
from torch import nn
from transformers.trainer_utils import TrainOutput

from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.training.mixin import AutoTPMixin


class _WithStockMethods(AxolotlTrainer):
    """Goes without three of axolotl's overrides.

    They would reset accelerate's record of the ranks, hide a failed save, and have all weights gathered at once.
    """

    create_accelerator_and_postprocess = transformers.Trainer.create_accelerator_and_postprocess
    _save_optimizer_and_scheduler = transformers.Trainer._save_optimizer_and_scheduler
    _save = transformers.Trainer._save


class AutoTPTrainer(AutoTPMixin, _WithStockMethods):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._autotp.has_plain_loss = True
        super().__init__(*args, **kwargs)
        self._uncounted = torch.zeros(2, dtype=torch.long, device=self._autotp.mesh.device)  # trainable, total

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        output = super().train(*args, **kwargs)
        self.save_model(_internal_call=True)
        return output

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Counts the tokens in place of axolotl, which would count each once for each TP rank, and wait for the sum."""
        if self.args.include_tkps and model.training and not self._autotp.is_padding:
            tokens = inputs.get("labels", inputs["input_ids"])
            self._uncounted[0] += tokens.ne(-100).sum()
            self._uncounted[1] += tokens.numel()
        with temporarily(self.args, include_tkps=False):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control, mesh = self.control, self._autotp.mesh
        if self.args.include_tkps and (control.should_log or control.should_save or control.should_evaluate):
            mesh.barrier("count the tokens")
            added = zip(("trainable", "total"), all_reduce(self._uncounted, mesh.dp).cpu(), strict=True)
            before = getattr(self.state, "tokens", {})
            self.state.tokens = {name: before.get(name, 0) + count for name, count in added}
            self._uncounted.zero_()
        super()._maybe_log_save_evaluate(*args, **kwargs)
