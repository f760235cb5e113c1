"""The habits of people's scripts, and checks for the three outcomes: equal, refused and warned."""

import warnings
from dataclasses import replace
from functools import partial

import torch
import transformers
from cases import OFFLOAD_OPTIMIZER, Case, lora_model, make_model, make_rows, make_trainer, pad_rows, zero, zero3
from models import IMAGE_TOKEN
from torch.nn.functional import cross_entropy

from hf_autotp import RefusalError
from hf_autotp.engine.zero3 import held_values
from hf_autotp.parallel.layer import shardings_of

# The default epsilon would turn the rounding of a gradient that is truly zero into a whole step.
ADAMW = {"optim": "adamw_torch", "learning_rate": 1e-2, "weight_decay": 0.1, "adam_epsilon": 1e-4}
IN_ORDER = {"train_sampling_strategy": "sequential", "remove_unused_columns": False}

# Each way in which gradients are reduced and stepped.
STAGES = {
    "1": zero(1),
    "1, overlapped": zero(1, overlap_comm=True),
    "1, offloaded": zero(1, **OFFLOAD_OPTIMIZER),
    "2": zero(2),
    "2, overlapped": zero(2, overlap_comm=True, reduce_bucket_size=3000),
    "2, offloaded": zero(2, **OFFLOAD_OPTIMIZER),
}
STAGES_3 = {"3": zero3(), "3, offloaded": zero3(**OFFLOAD_OPTIMIZER)}
ALL_STAGES = STAGES | STAGES_3


def callback(**events):
    """A callback whose events each get the step and the model."""

    def method(action):
        return lambda self, args, state, control, model, **kwargs: action(state.global_step, model) and None

    return type("Script", (transformers.TrainerCallback,), {name: method(each) for name, each in events.items()})()


def with_callback(case, **events):
    def options(model):
        given = case.options(model)
        return given | {"callbacks": [*given.get("callbacks", ()), callback(**events)]}

    return replace(case, options=options)


def subclass(**methods):
    """For `Case.trainer`. Each method also gets the inherited one."""

    def trainer(library):
        def method(name, own):
            return lambda self, *args, **kwargs: own(self, getattr(super(kind, self), name), *args, **kwargs)

        kind = type("Script", (library.Trainer,), {name: method(name, own) for name, own in methods.items()})
        return kind

    return trainer


def with_penalty(penalty):
    def compute_loss(self, inherited, model, inputs, return_outputs=False, num_items_in_batch=None):
        result = inherited(model, inputs, return_outputs, num_items_in_batch)
        return (result[0] + penalty(model), result[1]) if return_outputs else result + penalty(model)

    return subclass(compute_loss=compute_loss)


def l1_penalty(model):
    return 1e-3 * sum(weight.abs().sum() for weight in model.parameters())


def clamp_weights(step, model):
    for weight in model.parameters():
        weight.data.clamp_(-0.15, 0.9)


def some_pictures(rows):
    batch, pictured = pad_rows(rows), [index for index, row in enumerate(rows) if row["has_picture"]]
    batch["labels"][:, 0] = -100
    if pictured:
        batch["input_ids"][pictured, 0] = IMAGE_TOKEN
        batch["pixel_values"] = (batch["input_ids"][pictured, 1, None] * torch.arange(48.0)).sin().view(-1, 3, 4, 4)
    return batch


def llava_case(pictured, rows=32, **fields):
    """A vision-language job in which only the rows `pictured` have a picture."""
    return Case(
        partial(make_model, "llava", "ImageTextToText"),
        lambda: [row | {"has_picture": index in pictured} for index, row in enumerate(make_rows(rows))],
        **{"arguments": ADAMW | IN_ORDER, "micro_batch": 2, **fields},
        options=lambda model: {"data_collator": some_pictures},
    )


class TwoHeads(torch.nn.Module):
    """A script's own module around a backbone. Each row names the head that it is for."""

    def __init__(self, family="llama", runs_both=False):
        super().__init__()
        self.backbone, self.runs_both = make_model(family).model, runs_both
        self.heads = torch.nn.ModuleList(torch.nn.Linear(self.backbone.config.hidden_size, 3) for _ in range(2))

    def forward(self, input_ids, attention_mask, labels, task):
        pooled = self.backbone(input_ids, attention_mask).last_hidden_state.mean(1)
        used = range(2) if self.runs_both else task.unique().tolist()
        logits = {head: self.heads[head](pooled) for head in used}
        rows = [logits[head][row] for row, head in enumerate(task.tolist())]
        return {"loss": cross_entropy(torch.stack(rows), labels)}


def two_heads_case(task_of_row, rows=32, model=TwoHeads, **fields):
    def collate(rows):
        return pad_rows(rows) | {"task": torch.tensor([row["task"] for row in rows])}

    return Case(
        model,
        lambda: [row | {"labels": at % 3, "task": task_of_row(at)} for at, row in enumerate(make_rows(rows))],
        **{"arguments": ADAMW | IN_ORDER, "micro_batch": 2, **fields},
        options=lambda model: {"data_collator": collate},
    )


def refusal_of(function, *args, **kwargs):
    """A RefusalError's message as a result, so that the ranks stay up for the next case."""
    try:
        function(*args, **kwargs)
    except RefusalError as error:
        return str(error)
    raise AssertionError("It was not refused.")


def assert_refused(ranks, text, function, *args):
    """All ranks raise a RefusalError with `text` in it."""
    for message in ranks.run(refusal_of, function, *args):
        assert text in message


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    return "\n".join(str(warning.message) for warning in caught)


def assert_copies_are_equal(digests, tp):
    """`digests` has each rank's `digests_of_copies`."""
    assert digests[0]
    for first in range(0, len(digests), tp):
        group = digests[first : first + tp]
        for own in group:
            assert {name for name, (source, values) in own.items() if group[source][name][1] != values} == set()


def digests_of_copies(model, tp):
    """For each weight that several ranks of a TP group hold, the first of them and this rank's bytes."""
    shardings, rank, digests = shardings_of(model), torch.distributed.get_rank() % tp, {}
    for name, weight in model.named_parameters():
        if weight not in shardings or shardings[weight].spec.has_duplicates:
            source = shardings[weight].spec.first_holder(rank) if weight in shardings else 0
            digests[name] = source, held_values(weight).cpu().flatten().view(torch.uint8).numpy().tobytes()
    return digests


def copies_after_training(case, folder, tp):
    trainer = make_trainer(case, folder, tp)
    trainer.train()
    return digests_of_copies(trainer.model, tp)


LORA_AT_DP_3 = Case(
    partial(lora_model, "smol", r=16, init_lora_weights=True),
    partial(make_rows, 24),
    {"bf16": True, "optim": "adamw_torch", "learning_rate": 1e-3, "gradient_accumulation_steps": 1},
    micro_batch=2,
)
