"""Loads a model on all ranks without reading its weights."""

from typing import Any

from transformers import PreTrainedModel, TrainingArguments

from hf_autotp.mesh import Mesh
from hf_autotp.run.arguments import job_of, put_in_force
from hf_autotp.sharding.quantization import QuantizationError
from hf_autotp.weights.loading import Name, load_deferred


def load_model(
    name: Name, args: TrainingArguments | None = None, *, model_class: type | None = None, **from_pretrained_kwargs: Any
) -> PreTrainedModel:
    """Loads like `from_pretrained`, but reads no weight until a trainer or `initialize` gives each rank its part.

    The result is an ordinary model on the host, which PEFT can wrap. A weight that the script uses before then is
    loaded whole. An FP8 or MXFP4 checkpoint is dequantized. With `args`, all ranks must call it.

    Args:
        name: A model's name on the Hub, or its folder; a PEFT adapter's, to go on training it; or a model's config,
            for random weights.
        args: The training arguments, whose DeepSpeed config is put in force. A hand-written loop needs none.
        model_class: Such as `AutoModelForTokenClassification`. By default it is the class that the model was saved
            from, a sequence classifier if `num_labels` is given, or else a language model.
    """
    if args is None or (job := job_of(args)) is None:
        return load_deferred(name, model_class, **from_pretrained_kwargs)
    put_in_force(job, args)
    return load_on_all_ranks(name, job.mesh, model_class=model_class, **from_pretrained_kwargs)


def load_on_all_ranks(name: Name, mesh: Mesh, **options: Any) -> PreTrainedModel:
    """Loads a deferred model. If that fails on one rank, say for a folder that only one node has, all raise."""
    loaded = []

    def load() -> QuantizationError | None:
        try:
            loaded.append(load_deferred(name, **options))
        except QuantizationError as refusal:
            return refusal
        return None

    label = getattr(name, "model_type", name)
    for refusal in filter(
        None, mesh.run_on_all(load, lambda reason: OSError(f"{label} could not be loaded: {reason}"))
    ):
        raise refusal
    return loaded[0]
