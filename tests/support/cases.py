"""One runner, for the ranks and for the one process that they must equal."""

import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from models import MODELS, VISION_LANGUAGE, VOCABULARY
from releases import in_installed_words
from safetensors.torch import load_file
from torch.utils.data import IterableDataset
from transformers.core_model_loading import revert_weight_conversion

import hf_autotp
from hf_autotp.engine.zero3 import held_values

TOLERANCE = 1e-3
GLOBAL_BATCH = 8


def rank():
    return int(os.environ.get("RANK", 0))


def make_model(name="llama", kind=None, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**deepcopy(MODELS[name]) | changes)
    kind = kind or ("Seq2SeqLM" if config.is_encoder_decoder else "CausalLM")
    kind = "ImageTextToText" if name in VISION_LANGUAGE else kind
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or (
                name in VISION_LANGUAGE and not parameter.any()
            ):  # zeros and ones would hide a wrong cut
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def with_lora(model, seed=3, **settings):
    """B is not zero, or A would get no gradient."""
    torch.manual_seed(seed)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    defaults = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False, "task_type": task}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))


def lora_model(name="llama", **settings):
    return with_lora(make_model(name), **settings)


def rounded(dtype):
    """An fp32 model whose weights `dtype` can hold, so that runs in both types have the same start."""
    return make_model("smol").to(dtype).float()


def fp16_on_cpu():
    """DeepSpeed asks for fp16 instructions, but torch computes correctly without them."""
    return patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", return_value=True)


def make_rows(count=3 * GLOBAL_BATCH, lengths=(11,), seed=1):
    """Rows with different numbers of label tokens. No TP size divides the default length."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for index in range(count):
        ids = torch.randint(3, VOCABULARY, (lengths[index % len(lengths)],), generator=generator).tolist()
        prompt = index % (len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def pad_rows(rows, side="right"):
    def padded(lists, filler):
        tensors = [torch.tensor(values) for values in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)

    ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
    return {
        "input_ids": padded(ids, 0),
        "attention_mask": padded([[1] * len(row) for row in ids], 0),
        "labels": padded(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels),
    }


@dataclass(frozen=True)
class Case:
    """A training job. `engine` holds the arguments that only the ranks get."""

    model: Callable = make_model
    data: Callable = make_rows
    arguments: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    micro_batch: int = 1
    trainer: Callable = lambda library: library.Trainer
    options: Callable = lambda model: {}  # more for the trainer's constructor


def make_trainer(case, folder, tp=None):
    """Ours if `tp` is given. Otherwise the plain one, which takes each global batch in one piece."""
    library = transformers if tp is None else hf_autotp
    arguments = {
        "output_dir": str(folder),
        "per_device_train_batch_size": GLOBAL_BATCH,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "optim": "sgd",  # Adam would hide a wrong gradient scale
        "learning_rate": 0.5,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if tp is not None:
        replicas = int(os.environ["WORLD_SIZE"]) // tp
        accumulation = GLOBAL_BATCH // (case.micro_batch * replicas)
        arguments.update(per_device_train_batch_size=case.micro_batch, gradient_accumulation_steps=accumulation)
        arguments.update({"autotp_size": tp, **case.engine})
    trainer_class = case.trainer(library)
    is_seq2seq = issubclass(trainer_class, transformers.Seq2SeqTrainer)
    arguments_class = library.Seq2SeqTrainingArguments if is_seq2seq else library.TrainingArguments
    args = arguments_class(**in_installed_words(arguments | case.arguments))
    model = case.model()
    options = {"model": model, "train_dataset": case.data(), "data_collator": pad_rows, **case.options(model)}
    trainer = trainer_class(args=args, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@dataclass
class Run:
    logs: list
    held: int  # parameters on this rank
    folder: Path

    def series(self, key):
        return [entry[key] for entry in self.logs if key in entry]

    @property
    def weights(self):
        (file,) = self.folder.glob("*model.safetensors")
        return load_file(file)


def finish(trainer, folder, **train_options):
    trainer.train(**train_options)
    trainer.save_model(str(folder / "export"))
    held = sum(held_values(parameter).numel() for parameter in trainer.model.parameters())
    return Run(trainer.state.log_history, held, folder / "export")


def train(case, folder, tp=None):
    return finish(make_trainer(case, folder, tp), folder)


def stored_weights(model):
    """By the names that they have in the model's or the adapter's file."""
    if hasattr(model, "peft_config"):
        prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
        return {prefix + name: weight for name, weight in peft.get_peft_model_state_dict(model).items()}
    if not isinstance(model, transformers.PreTrainedModel):
        return model.state_dict()
    return revert_weight_conversion(model, model.state_dict())


def assert_same_run(runs, reference, start, tolerance=TOLERANCE, zero_loss=1e-12):
    """Each rank's losses and gradient norms, and the update of each exported weight since `start`.

    `zero_loss` is what rounding may leave of a loss whose terms cancel.
    """
    assert reference.series("loss")
    for run in runs:
        for key in ("loss", "grad_norm", "eval_loss"):
            assert run.series(key) == pytest.approx(reference.series(key), rel=tolerance, abs=zero_loss), key
    before = start if isinstance(start, dict) else stored_weights(start)
    ours, theirs = runs[0].weights, reference.weights
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (weight.shape, weight.dtype), name
        update, error = (weight - before[name]).norm(), (ours[name] - weight).norm()
        # The floor is fp32's rounding of the weight itself, for those whose true gradient is zero.
        assert error <= tolerance * update + 1e-7 * weight.norm(), f"{name}: off by {error / update:.2e} of its update"


def assert_follows(run, reference, dtype):
    for key in ("loss", "grad_norm"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=4 * torch.finfo(dtype).eps), key
    assert {weight.dtype for weight in run.weights.values()} == {dtype}


def assert_equals_one_process(ranks, case, folder):
    runs = ranks.run(train, case, folder / "ranks", ranks.tp)
    reference = train(case, folder / "one")
    assert_same_run(runs, reference, case.model())
    return runs, reference


def on(event, action, step=None):
    """A callback that calls `action` at one event, of every step or of one."""

    def act(self, args, state, control, **kwargs):
        if step in (None, state.global_step):
            action()

    return type("Acting", (transformers.TrainerCallback,), {event: act})()


def zero(stage, **settings):
    return {"deepspeed": {"zero_optimization": {"stage": stage, **settings}}}


def zero3(**settings):
    """By default DeepSpeed would keep a tiny model's weights gathered, and hide a use of one that is not."""
    return zero(3, **{"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, **settings})


OFFLOAD_OPTIMIZER = {"offload_optimizer": {"device": "cpu"}}
OFFLOAD_BOTH = {**OFFLOAD_OPTIMIZER, "offload_param": {"device": "cpu"}}
