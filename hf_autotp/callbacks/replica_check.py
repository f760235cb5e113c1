"""Stops a run whose copies of a weight have drifted apart, which makes every later step wrong."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from hf_autotp.engine.zero3 import held_values
from hf_autotp.mesh import Mesh, engine_mesh
from hf_autotp.parallel.collectives import all_gather, all_reduce
from hf_autotp.parallel.layer import shardings_of

_SAMPLED_VALUES = 2**18  # of each weight; only a replicated embedding or head has more


class ReplicaCheckCallback(TrainerCallback):
    """At each log step, compares the weights that several ranks of a TP group hold.

    Args:
        tolerance: The largest difference allowed, relative to a weight's largest value. The default allows only for
            rounding, since ZeRO may sum the same gradient in another order on another rank.
    """

    def __init__(self, tolerance: float | None = None) -> None:
        self.tolerance = tolerance

    def on_step_end(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        if control.should_log and (mesh := engine_mesh(args.ddp_timeout)) is not None and mesh.tp.size > 1:
            mesh.barrier("check the replicated weights")
            if drifted := self._drifted(model, mesh):
                others = f" and {len(drifted) - 1} other weights" if len(drifted) > 1 else ""
                raise RuntimeError(
                    f"At step {state.global_step}, the ranks of a TP group disagree on {drifted[0]}{others}. Look for "
                    "code that changes weights, batches or random numbers on some ranks only, and resume from an "
                    "earlier checkpoint."
                )

    on_epoch_end = on_step_end

    @torch.no_grad()
    def _drifted(self, model: nn.Module, mesh: Mesh) -> list[str]:
        shardings = shardings_of(model)
        verdicts: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            if parameter in shardings and shardings[parameter].spec.has_duplicates:
                verdicts[name] = self._differs(parameter, shardings[parameter].spec.first_holder(mesh.tp.rank), mesh)
            elif not hasattr(parameter, "tensor_model_parallel") and held_values(parameter).numel():
                verdicts[name] = self._differs(parameter, 0, mesh)
        if not verdicts:
            return []
        anywhere = all_reduce(all_reduce(torch.stack(list(verdicts.values())).int(), mesh.tp), mesh.dp)
        return [name for name, ranks in zip(verdicts, anywhere.tolist(), strict=True) if ranks]

    def _differs(self, parameter: Tensor, first_holder: int, mesh: Mesh) -> Tensor:
        weight = held_values(parameter)  # under ZeRO-3, the ranks of a TP group hold the same partition of a copy
        mine = weight.flatten()[:: 1 + weight.numel() // _SAMPLED_VALUES].to(mesh.device, torch.float32)
        first = all_gather(mine, mesh.tp)[first_holder]
        tolerance = max(1e-5, 2 * torch.finfo(weight.dtype).eps) if self.tolerance is None else self.tolerance
        return ((mine - first).abs().max() > tolerance * first.abs().max()) | (mine.isnan() != first.isnan()).any()
