"""Says which releases of the libraries below us are tested, and evens out all that differs between them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from sys import modules
from typing import Any

import torch
import torch.distributed as dist
import transformers
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import Tensor, nn
from torch.nn import functional

from hf_autotp.overrides import temporarily

# Any other release may have changed a built-in family's code, or what that code computes.
TESTED = {
    "transformers": ("5.16.1", "5.27.1"),
    "torch": ("2.11.*", "2.13.*", "2.16.*"),
    "deepspeed": ("0.20.3", "0.20.4"),
    "accelerate": ("1.13.*", "1.16.*"),
    "peft": ("0.20.*", "0.22.*"),
}

# torch 2.13 renamed them, and warns of the old names.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def empty_host_cache() -> None:
    """Frees the pinned memory that torch keeps for reuse. The call is public from torch 2.13 on."""
    (getattr(torch.accelerator, "empty_host_cache", None) or vars(torch._C)["_host_emptyCache"])()


# The name of the training argument. Where both exist, the second is deprecated, and no longer read.
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(transformers.TrainingArguments, name)
)

# Whether `Trainer` takes a step if the data ends in the middle of an accumulation, and its length has not said so.
STEPS_WHEN_DATA_ENDS = Version(transformers.__version__) >= Version("5.27.1")

_PROMOTES_IN_LOSSES = Version(torch.__version__) >= Version("2.13")
_mse_loss = functional.mse_loss


def untested_releases() -> list[str]:
    """Returns the name and version of each imported library whose release is not among the tested ones."""
    imported = {name: modules[name].__version__ for name in TESTED if modules.get(name) is not None}
    return [
        f"{name} {version}"
        for name, version in imported.items()
        if not any(SpecifierSet(f"=={tested}").contains(version) for tested in TESTED[name])
    ]


def enable_checkpointing(model: transformers.PreTrainedModel) -> None:
    getattr(model, f"{CHECKPOINTING}_enable")({"use_reentrant": False})


def resuming_loaders_by(skip: Callable[[Any, int], Any]) -> AbstractContextManager[None]:
    """Has a `Trainer` that lacks `get_resumed_dataloader` call `skip` in its place."""
    if hasattr(transformers.Trainer, "get_resumed_dataloader"):
        return nullcontext()
    return temporarily(import_module("transformers.trainer"), skip_first_batches=skip)


def has_summed_loss(trainer: transformers.Trainer) -> bool:
    """Tells whether the trainer declares that its loss is divided by the targets of a whole accumulation."""
    return hasattr(transformers.Trainer, "loss_is_scaled_for_ga") and bool(trainer.loss_is_scaled_for_ga)


def with_mixed_type_losses() -> AbstractContextManager[None]:
    """Lets the squared error of 16-bit predictions and fp32 labels have a gradient, as it has in a newer torch."""
    return nullcontext() if _PROMOTES_IN_LOSSES else temporarily(functional, mse_loss=_promoting_mse_loss)


def _promoting_mse_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _mse_loss(input.to(torch.result_type(input, target)), target, *args, **kwargs)


def without_gpu_kernels() -> AbstractContextManager[None]:
    """Has mixers run on the host, where an older transformers would call fla's or causal-conv1d's kernels for a GPU."""
    return temporarily(import_module("transformers.integrations.hub_kernels"), is_torchdynamo_exporting=lambda: True)


def functions_with_hub_kernels(module: nn.Module) -> list[nn.Module]:
    """Returns the functions of a module that run a kernel from the Hub. Older releases turn none on unasked."""
    find = getattr(modules.get("kernels"), "get_kernelized_layers", None)
    return [] if find is None else [function.module for function in find(module).funcs.values()]
