"""A hand-written loop on `initialize`, and the plain PyTorch loop in one process that it must equal."""

from dataclasses import dataclass, field
from functools import partial

import torch
from cases import (
    GLOBAL_BATCH,
    Run,
    assert_same_run,
    make_model,
    make_rows,
    pad_rows,
    zero,
)
from torch.utils.data import DataLoader

import hf_autotp
from hf_autotp.engine.zero3 import held_values

CLIP, EPOCHS = 0.5, 2
SGD, ADAMW = partial(torch.optim.SGD, lr=0.5), partial(torch.optim.AdamW, lr=1e-2)
DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)


@dataclass(frozen=True)
class Loop:
    model: object = partial(make_model, "smol")
    data: object = partial(make_rows, 19, lengths=(11, 6, 9))  # two whole steps and a short one
    engine: dict = field(default_factory=partial(zero, 1))
    optimizer: object = SGD
    shuffles: bool = False
    collate: object = pad_rows


def start(loop, tp, **changes):
    config = {**loop.engine["deepspeed"], "train_batch_size": GLOBAL_BATCH, "gradient_clipping": CLIP}
    options = {"model": loop.model(), "optimizer": loop.optimizer, "lr_scheduler": DECAY, "config": config}
    data = DataLoader(loop.data(), 2, shuffle=loop.shuffles, collate_fn=loop.collate)
    return hf_autotp.initialize(**{"training_data": data, "autotp_size": tp, **options, **changes})


def train_on(batch, engine, logs):
    """Returns whether the micro-batch has ended a step."""
    engine.backward(engine.compute_loss(batch))
    ends_step = engine.is_gradient_accumulation_boundary()
    engine.step()
    if ends_step:
        logs.append({"loss": engine.step_loss.item(), "grad_norm": float(engine.get_global_grad_norm())})
    return ends_step


def run_loop(loop, folder, tp, checkpoint=None, keep=None, **options):
    engine, _, loader, _ = start(loop, tp, **options)
    logs = engine.load_checkpoint(checkpoint)[1]["logs"] if checkpoint else []
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            if train_on(batch, engine, logs):
                engine.save_checkpoint(folder, client_state={"logs": logs}, keep=keep)
    engine.save_model(folder / "export")
    return Run(logs, sum(held_values(parameter).numel() for parameter in engine.parameters()), folder / "export")


def run_alone(loop, folder):
    model, logs = loop.model(), []
    optimizer = loop.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    scheduler = DECAY(optimizer)
    for _ in range(EPOCHS):
        for batch in DataLoader(loop.data(), GLOBAL_BATCH, collate_fn=loop.collate):
            (loss := model(**batch).loss).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            logs.append({"loss": loss.item(), "grad_norm": norm.item()})
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    model.save_pretrained(folder)
    return Run(logs, sum(parameter.numel() for parameter in model.parameters()), folder)


def assert_equals_plain_loop(ranks, loop, folder):
    runs, reference = ranks.run(run_loop, loop, folder / "ranks", ranks.tp), run_alone(loop, folder / "one")
    assert_same_run(runs, reference, loop.model())
    return runs, reference
