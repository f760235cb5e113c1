"""Counts a micro-batch's targets: the number that a model's own loss is a mean over."""

import inspect
import re
from collections.abc import Mapping

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.trainer_pt_utils import find_batch_size

from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.peft import without_adapters
from hf_autotp.sharding.survey import inner_models

_IGNORED = -100


def count_targets(batch: object, shifts: bool) -> Tensor | int:
    """Returns the labels that the loss reads, or else the rows. If it `shifts` them, a row's first is not read."""
    fields = batch if isinstance(batch, Mapping) else {}
    if isinstance(labels := fields.get("shift_labels"), Tensor):
        return labels.ne(_IGNORED).sum()
    if isinstance(labels := fields.get("labels"), Tensor):
        return (labels[..., 1:] if shifts and labels.ndim > 1 else labels).ne(_IGNORED).sum()
    return find_batch_size(batch) or 1


def shifts_labels(model: nn.Module) -> bool:
    """Tells whether the model's loss compares each position with the next one's label.

    transformers chooses a loss by the class's name, and takes the causal one where the name says nothing, as for GPT-2
    or a user's subclass. Some of its decoders, such as BART's, never call that loss and expect labels already shifted.
    """
    core = without_adapters(model)
    if not isinstance(core, PreTrainedModel):
        return any(map(shifts_labels, inner_models(core))) or _seems_to_shift(core)
    if core.config.is_encoder_decoder:
        return False
    loss = LOSS_MAPPING.get(getattr(core, "loss_type", None))
    if loss is None and isinstance(core, GenerationMixin):
        loss = ForCausalLMLoss
    if loss is not ForCausalLMLoss:
        return False
    if not is_unpatched(type(core).forward):
        return True
    return any(name == "loss_function" or name.startswith("shift") for name in _names_in_forwards(core))


def takes_own_mean(model: nn.Module) -> bool:
    """Tells whether the model is one of transformers' whose loss ignores `num_items_in_batch`, though it accepts it."""
    core = without_adapters(model)
    if not isinstance(core, PreTrainedModel) or not is_unpatched(core.forward):
        return False
    names = _names_in_forwards(core)
    return "CrossEntropyLoss" in names and names.isdisjoint({"loss_function", "num_items_in_batch"})


def has_scripts_loss(model: nn.Module) -> bool:
    """Tells whether the model's loss is the script's, and not one of transformers'."""
    core = without_adapters(model)
    if not isinstance(core, PreTrainedModel) or not type(core).forward.__module__.startswith("transformers"):
        return True
    return not getattr(vars(core).get("_loss_function"), "__module__", "transformers.").startswith("transformers.")


def _seems_to_shift(module: nn.Module) -> bool:
    """Guesses from a script's own forward whether it drops each row's first label. `loss_mean_over` overrules it."""
    try:
        return re.search(r"labels?\[[^]]*\b1:\s*]", inspect.getsource(type(module).forward)) is not None
    except (OSError, TypeError):
        return False


def _names_in_forwards(model: PreTrainedModel) -> set[str]:
    """Returns the attributes and variables in the forwards of a model and of the models inside it."""
    kinds = {type(module) for module in model.modules() if isinstance(module, PreTrainedModel)}
    codes = (inspect.unwrap(kind.forward).__code__ for kind in kinds)
    return {name for code in codes for name in (*code.co_names, *code.co_varnames)}
