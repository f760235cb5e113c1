"""A model from its name, folder or config, with weights that take no memory until a rank reads its part of them."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeAlias

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.weights.deferring import deferring
from hf_autotp.weights.files import without_progress_bars
from hf_autotp.weights.initialization import with_random_weights
from hf_autotp.weights.quantized import in_four_bits, quantization_options

_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_LABEL_OPTIONS = "num_labels", "id2label", "label2id", "problem_type"
_CLASSES_BY_PEFT_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}

Name: TypeAlias = str | Path | PreTrainedConfig


class BaseModelError(RefusalError):
    """The error for a model that is not the one that an adapter was trained on."""


def load_deferred(name: Name, model_class: Any = None, **options: Any) -> Any:
    """Loads a model without reading its weights.

    `options` are those of `from_pretrained`, or for a config those of `from_config`.
    """
    if isinstance(name, PreTrainedConfig):
        quantization = options.pop("quantization_config", None)
        with deferring(), torch.device("meta"):
            skeleton = _upstream.from_config(model_class or _choose_class(name, options), name, **options)
        model = with_random_weights(skeleton)
        return model if quantization is None else in_four_bits(model, quantization)
    if find_adapter_config_file(str(name), **_only(options, *_HUB_OPTIONS)) is not None:
        return load_with_adapter(name, None, model_class, **options)
    config = options.get("config")
    if not isinstance(config, PreTrainedConfig):
        config = AutoConfig.from_pretrained(config or name, **_only(options, *_HUB_OPTIONS, "trust_remote_code"))
    options |= quantization_options(config, options.get("quantization_config"))
    # transformers' bar would count weights that are not read yet.
    with deferring(), without_progress_bars("Loading weights"):
        return (model_class or _choose_class(config, options)).from_pretrained(name, **options)


def load_with_adapter(
    adapter: str | Path,
    base: str | None,
    model_class: Any = None,
    prepare_base: Callable[[PreTrainedModel], None] = lambda model: None,
    **options: Any,
) -> Any:
    """Returns a trainable PeftModel, whose base has the vocabulary and the labels that the adapter was trained with."""
    import peft

    hub_options = _only(options, *_HUB_OPTIONS)
    config = peft.PeftConfig.from_pretrained(str(adapter), **hub_options)
    if not (base := base or config.base_model_name_or_path):
        raise BaseModelError("its adapter_config.json has no base_model_name_or_path, so its base model is unknown")
    weights = peft.load_peft_weights(str(adapter), "cpu", **hub_options)
    rows = {name.removeprefix("base_model.model."): len(weight) for name, weight in weights.items() if weight.ndim}
    if labels := rows.get("score.weight") or rows.get("classifier.out_proj.weight") or rows.get("classifier.weight"):
        options.setdefault("num_labels", labels)
    if model_class is None and config.task_type in _CLASSES_BY_PEFT_TASK:
        model_class = getattr(transformers, _CLASSES_BY_PEFT_TASK[config.task_type])
    try:
        model = load_deferred(base, model_class, **options | {"revision": config.revision or "main", "subfolder": ""})
    except OSError as error:
        raise BaseModelError(f"its base model, {base}, cannot be read ({error})") from error
    prepare_base(model)
    if (tokens := _vocabulary_size(model, rows, config)) != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    options = {"is_trainable": not config.is_prompt_learning, "strict_adapter_check": "ignore", **hub_options}
    try:
        adapted = peft.PeftModel.from_pretrained(model, str(adapter), **options)
        _require_matched(adapted, adapted.load_adapter(str(adapter), "default", **options))  # again, for its report
    except RuntimeError as error:
        raise BaseModelError(f"it does not fit the base model {base} ({shorten(str(error), 300)})") from error
    return adapted


def _vocabulary_size(base: PreTrainedModel, rows: dict[str, int], config: Any) -> int:
    """Returns the size of an embedding or a head among an adapter's weights, or else enough for its trained tokens."""
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    layers = [embedding, head] if getattr(head, "out_features", None) == embedding.num_embeddings else [embedding]
    slots = [name for name, module in base.named_modules() if module in layers]
    stored = (f"{slot}.{inner}weight" for slot in slots for inner in ("", "base_layer.", "token_adapter.base_layer."))
    trained = getattr(config, "trainable_token_indices", None) or []
    tokens = chain.from_iterable(trained.values()) if isinstance(trained, dict) else trained
    return next(filter(None, map(rows.get, stored)), max(embedding.num_embeddings, max(tokens, default=0) + 1))


def _require_matched(model: Any, report: Any) -> None:
    """Refuses adapter weights that do not match the model.

    PEFT's strict check rejects its own files: for a resized embedding's spare copy, a tied head's tokens or a prompt.
    """
    tied = (f"{name}." for name, module in model.named_modules() if getattr(module, "tied_adapter", None))
    own = "prompt_embeddings", *tied
    unexpected = [key for key in report.unexpected_keys if ".modules_to_save." not in key and not key.startswith(own)]
    if unmatched := [*report.missing_keys, *unexpected]:
        raise RuntimeError(f"only one of the two has {unmatched[0]}")


def _choose_class(config: PreTrainedConfig, options: dict[str, Any]) -> Any:
    """Picks the class that the model was saved from; a classifier if labels are asked for; or else a language model."""
    architecture = (config.architectures or [""])[0]
    if _only(options, *_LABEL_OPTIONS) and "Classification" not in architecture:
        return transformers.AutoModelForSequenceClassification
    for auto_class, reference in getattr(config, "auto_map", {}).items():
        if auto_class.startswith("AutoModelFor") and reference.endswith(f".{architecture}"):
            return getattr(transformers, auto_class)
    saved_from = getattr(transformers, architecture, None) if "For" in architecture else None
    if getattr(saved_from, "config_class", None) is type(config):
        return saved_from
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _only(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
