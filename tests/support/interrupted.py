"""A job to interrupt and resume: two epochs of three steps, with checkpoints at steps 2, 4 and 6."""

import warnings
from dataclasses import replace
from functools import partial

import torch
from cases import Case, assert_same_run, finish, make_model, make_rows, make_trainer, on, train

from hf_autotp.durable import FileRecord, files_in

ADAMW = {"optim": "adamw_torch", "learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 1}
SAVES = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 2}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}

# Without dropout, whose masks depend on the layout.
JOB = Case(
    partial(make_model, "smol"),
    arguments={**ADAMW, **SAVES},
    micro_batch=2,
    options=lambda model: {"eval_dataset": make_rows(4, seed=2)},
)
DROPPING_JOB = replace(JOB, model=partial(make_model, "smol", attention_dropout=0.2))


def changed(case, callbacks=None, **arguments):
    """`callbacks` makes them on each rank."""

    def options(model):
        return case.options(model) | ({"callbacks": callbacks()} if callbacks else {})

    return replace(case, arguments={**case.arguments, **arguments}, options=options)


def resume(case, folder, tp, checkpoint=True):
    """The run, with the step that it started from and the warnings of skipped checkpoints."""
    trainer = make_trainer(case, folder, tp)
    first_steps = []
    trainer.add_callback(on("on_train_begin", lambda: first_steps.append(trainer.state.global_step)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = finish(trainer, folder, resume_from_checkpoint=checkpoint)
    (run.first_step,) = first_steps
    run.skipped = [str(warning.message) for warning in caught if "Skipping" in str(warning.message)]
    return run


def assert_identical(run, unbroken):
    for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert run.series(key) == unbroken.series(key), key
    torch.testing.assert_close(run.weights, unbroken.weights, rtol=0, atol=0)


def checkpoints(folder):
    """Also what a save has left behind."""
    return sorted(path.name for path in folder.iterdir() if path.name.startswith(("checkpoint", "_")))


def snapshot(folder):
    return {name: (FileRecord.of(folder / name), (folder / name).stat().st_mtime_ns) for name in files_in(folder)}


def overwrite(path):
    """Flip some bytes in the middle, which leaves the size as it was."""
    content = bytearray(path.read_bytes())
    middle = slice(len(content) // 2, len(content) // 2 + 8)
    content[middle] = bytes(byte ^ 0xFF for byte in content[middle])
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def assert_moves(layouts, job, source, target, folder, **changes):
    """The rest of a run on another layout equals both the unbroken run and one process."""
    source, target = layouts[source], layouts[target]
    unbroken = source.run(train, job, folder / "unbroken", source.tp)[0]
    checkpoint = folder / "unbroken/checkpoint-2"
    before = snapshot(checkpoint)
    runs = target.run(resume, replace(job, **changes), folder / "moved", target.tp, checkpoint)

    assert runs[0].first_step == 2
    assert snapshot(checkpoint) == before
    for reference in (unbroken, train(job, folder / "one")):
        assert_same_run(runs, reference, job.model())


def partly_frozen(**options):
    model = make_model("smol", **options)
    model.model.layers[0].self_attn.requires_grad_(False)
    model.model.norm.requires_grad_(False)
    model.model.register_buffer("offset", torch.rand(3))
    return model
