"""Numbers that describe the whole job: each token, sample and operation is counted once."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.training.base import with_engine
from hf_autotp.training.steps import TrueMeanSteps
from hf_autotp.weights.gathering import ParameterCounts


class TrueCounts(TrueMeanSteps):
    _census: ParameterCounts
    _tr_loss: Tensor  # since the last log

    @with_engine
    def get_tp_size(self) -> int:
        return self._mesh.tp.size

    @with_engine
    def floating_point_ops(self, inputs: Mapping[str, Any]) -> int:
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        return 0 if tokens is None or self._is_padding else 6 * tokens.numel() * self._census.outside_embeddings

    @with_engine
    def store_flos(self) -> None:
        self._mesh.barrier("add up the step's work")
        self.current_flos /= self._mesh.tp.size  # transformers sums it over all ranks
        super().store_flos()

    @with_engine
    def _maybe_log_save_evaluate(self, loss_sum: Tensor, *args: Any, **kwargs: Any) -> None:
        self._mesh.barrier("end a training step")
        logs = self.control.should_log
        super()._maybe_log_save_evaluate(loss_sum, *args, **kwargs)
        if logs:
            loss_sum.zero_()  # transformers subtracts it from itself, which keeps a NaN for ever

    @with_engine
    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._mesh.barrier("add up the last steps' loss")  # transformers would take this replica's for the job's
        self._tr_loss = all_reduce(self._tr_loss, self._mesh.dp) / self._mesh.dp.size
        return super()._finalize_training(*args, **kwargs)

    @with_engine
    def _track_num_input_tokens(self, inputs: Mapping[str, Any]) -> None:
        if self._is_padding:
            inputs = {name: value[:0] for name, value in inputs.items() if isinstance(value, Tensor) and value.ndim}
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)  # sums over all ranks
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self._mesh.tp.size

    def _summary(self, dtype: torch.dtype) -> str:
        tp, dp, args = self._mesh.tp.size, self._mesh.dp.size, self.args
        shares = [f"{held / self._census.total:.1%}" for held in self._census.by_rank]
        return (
            f"hf_autotp: TP {tp} x DP {dp}, ZeRO-{args.deepspeed_plugin.zero_stage}, "
            f"{str(dtype).removeprefix('torch.')} on {self._mesh.device.type}\n"
            f"  global batch {self.get_total_train_batch_size(args)} = micro-batch {self._train_batch_size} "
            f"x accumulation {args.gradient_accumulation_steps} x DP {dp}\n"
            f"  {self._census.total:,} parameters, of which "
            + (f"each rank holds {shares[0]}" if len(set(shares)) == 1 else f"the ranks hold {', '.join(shares)}")
            + "".join(f"\n  {remark}" for remark in getattr(self.model, "autotp_remarks", ()))
        )
