"""Stops a run whose replicas of a weight have drifted apart, which makes every later step wrong."""

import torch
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.engine.zero3 import held_values
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.collectives import all_gather, all_reduce
from hf_autotp.parallel.layer import shardings_of

_SAMPLED_VALUES = 2**18  # of each weight; only a replicated embedding or head has more
_LOSS_TOLERANCE = 0.01  # a GPU's kernels need not round alike


def check_replicas(model: nn.Module, mesh: Mesh, step: int, tolerance: float | None = None) -> None:
    """Compares the weights that several ranks of a TP group hold, and raises on all ranks if any differ."""
    if mesh.tp.size == 1:
        return
    mesh.barrier("check the replicated weights")
    with _upstream.disable_torch_function():  # the weights' watch
        drifted = _find_drifted(model, mesh, tolerance)
    if drifted:
        others = f" and {len(drifted) - 1} other weights" if len(drifted) > 1 else ""
        raise RuntimeError(
            f"At step {step}, the ranks of a TP group disagree on {drifted[0]}{others}. Look for code that changes "
            "weights, batches or random numbers on some ranks only, and resume from an earlier checkpoint."
        )


def check_losses(loss: Tensor, mesh: Mesh, step: int) -> None:
    """Raises on all ranks if a TP group's have different losses, which equal copies of the weights would not show."""
    if mesh.tp.size == 1:
        return
    losses = mesh.tp.all_gather(float(loss))
    if mesh.dp.max(max(losses) - min(losses) > _LOSS_TOLERANCE * max(map(abs, losses))):
        raise RuntimeError(
            f"At step {step}, the ranks of a TP group disagree on the loss. Look for code that changes batches or "
            "draws random numbers in another way on each rank, and resume from an earlier checkpoint."
        )


@torch.no_grad()
def _find_drifted(model: nn.Module, mesh: Mesh, tolerance: float | None) -> list[str]:
    shardings = shardings_of(model)
    differs: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter in shardings and shardings[parameter].spec.has_duplicates:
            differs[name] = _differs(parameter, shardings[parameter].spec.first_holder(mesh.tp.rank), mesh, tolerance)
        elif not hasattr(parameter, "tensor_model_parallel") and held_values(parameter).numel():
            differs[name] = _differs(parameter, 0, mesh, tolerance)
    if not differs:
        return []
    anywhere = all_reduce(all_reduce(torch.stack(list(differs.values())).int(), mesh.tp), mesh.dp)
    return [name for name, ranks in zip(differs, anywhere.tolist(), strict=True) if ranks]


def _differs(parameter: Tensor, first_holder: int, mesh: Mesh, tolerance: float | None) -> Tensor:
    weight = held_values(parameter)  # under ZeRO-3, the ranks of a TP group hold the same partition of a replica
    mine = weight.flatten()[:: 1 + weight.numel() // _SAMPLED_VALUES].to(mesh.device, torch.float32)
    first = all_gather(mine, mesh.tp)[first_holder]
    if tolerance is None:
        tolerance = max(1e-5, 2 * torch.finfo(weight.dtype).eps)
    return ((mine - first).abs().max() > tolerance * first.abs().max()) | (mine.isnan() != first.isnan()).any()
