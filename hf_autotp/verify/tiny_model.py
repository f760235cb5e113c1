"""Builds a tiny model, with weights and a batch that would show a wrong sharding."""

from copy import deepcopy
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import PreTrainedConfig, PreTrainedModel

from hf_autotp import _upstream
from hf_autotp.deferred import HOST
from hf_autotp.errors import RefusalError
from hf_autotp.log import quietly
from hf_autotp.rng import fork_rng
from hf_autotp.verify.pictures import with_pictures
from hf_autotp.verify.shrink_config import PLAIN_TOKENS, shrunken_configs

_MOST_PARAMETERS = 250_000_000
_ROWS, _LENGTH = 3, 13  # no usual TP size divides the tokens


class ShrinkingError(RefusalError):
    """The error for a model that has no tiny copy which keeps all its kinds of module and runs on the host."""


def build_tiny_model(model_class: type[PreTrainedModel], config: PreTrainedConfig, tp_size: int) -> PreTrainedModel:
    """Builds a tiny copy in fp32 on the host, the same in every process, with each of the model's kinds of module."""
    with quietly(), fork_rng(HOST, 0), _upstream.without_zero_init():
        try:
            anatomy = _anatomy(_build(model_class, deepcopy(config), "meta"))
            failures = []
            for small in shrunken_configs(config, tp_size):
                try:
                    small.validate()
                    _require_likeness(_build(model_class, small, "meta"), anatomy)
                    return _with_telling_weights(_build(model_class, small, HOST))
                except Exception as error:  # an architecture's own code, on sizes that it may not expect
                    failures.append(error)
            raise failures[0]
        except Exception as error:
            reason = shorten(f"{type(error).__name__}: {error}", 200)
            raise ShrinkingError(f"A model of type {config.model_type} cannot be shrunk ({reason})") from error


def sample_inputs(model: PreTrainedModel, seed: int = 0, pictures: bool = True) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    with quietly(), fork_rng(HOST, seed), HOST:
        ids = torch.randint(PLAIN_TOKENS.start, PLAIN_TOKENS.stop, (_ROWS, _LENGTH))
        if name == "pixel_values" and hasattr(config, "num_channels"):
            inputs = {name: torch.randn(_ROWS, config.num_channels, config.image_size, config.image_size)}
        elif name == "input_features" and hasattr(config, "num_mel_bins"):
            inputs = {name: torch.randn(_ROWS, config.num_mel_bins, 2 * config.max_source_positions)}
        else:
            lengths = _LENGTH - torch.arange(_ROWS)
            inputs = {"input_ids": ids, "attention_mask": (torch.arange(_LENGTH) < lengths[:, None]).long()}
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids[:, 2:].flip(1)
        return with_pictures(model, inputs) if pictures else inputs


def with_labels(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    if "decoder_input_ids" in inputs:
        return inputs | {"labels": inputs["decoder_input_ids"].roll(-1, 1)}
    is_text = (inputs["attention_mask"] == 1) & (inputs["input_ids"] < PLAIN_TOKENS.stop)
    return inputs | {"labels": inputs["input_ids"].masked_fill(~is_text, -100)}


def sample_loss(model: PreTrainedModel, inputs: dict[str, Tensor], seed: int = 0) -> Tensor:
    """Returns a loss that suits any head or none, by taking the first output that is not a loss for logits.

    Each layer's hidden states add a term, in which each token has a weight of its own.
    """
    with fork_rng(HOST, seed):
        outputs = model(**inputs, return_dict=True, output_hidden_states=True)
    with fork_rng(HOST, 0):
        tensors = [output for output in outputs.values() if isinstance(output, Tensor)]
        scores = next(tensor for tensor in tensors if tensor.ndim)
        scores = pad(scores.reshape(-1, scores.size(-1)), (0, 1))  # a regression has only one
        targets = torch.randint(scores.size(1), (len(scores),), device=HOST)
        states = [each for each in outputs.get("hidden_states") or () if isinstance(each, Tensor)]
        terms = [(each.tanh() * torch.randn(each.shape, device=HOST)).mean() for each in states]
    return cross_entropy(scores, targets) + sum(tensor for tensor in tensors if not tensor.ndim) + sum(terms)


def _build(model_class: type[PreTrainedModel], config: PreTrainedConfig, device: torch.device | str) -> PreTrainedModel:
    """Builds a model without kernels that need a GPU."""
    choices = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device(device):
        return _upstream.from_config(model_class, config, dtype=torch.float32, **choices)


def _anatomy(model: nn.Module) -> set[tuple[str, ...]]:
    """Returns each kind of module that has weights, with the names of its children other than numbers."""
    modules = (module for module in model.modules() if next(module.parameters(), None) is not None)
    return {(type(m).__name__, *(name for name, _ in m.named_children() if not name[-1].isdigit())) for m in modules}


def _require_likeness(skeleton: Any, anatomy: set[tuple[str, ...]]) -> None:
    if lacking := anatomy - _anatomy(skeleton):
        raise ShrinkingError(f"it loses a kind of {min(lacking)[0]}")
    if skeleton.num_parameters() > _MOST_PARAMETERS:
        raise ShrinkingError(f"it keeps {skeleton.num_parameters():,} parameters")


@torch.no_grad()
def _with_telling_weights(model: PreTrainedModel) -> PreTrainedModel:
    for parameter in model.parameters():
        if parameter.ndim < 2 or not parameter.any():  # zeros and ones would hide a wrong cut
            parameter += (0.1 if parameter.ndim < 2 else 0.02) * torch.randn_like(parameter)
    for module in model.modules():
        # Such attention has learnt its scale in this norm. At 1, its softmax would be sharp enough to magnify rounding.
        if getattr(module, "scaling", None) == 1 and hasattr(getattr(module, "q_norm", None), "weight"):
            module.q_norm.weight /= len(module.q_norm.weight) ** 0.5
    if not sample_loss(model, sample_inputs(model, pictures=False)).isfinite():
        raise ShrinkingError("its random weights give no finite loss")
    return model
