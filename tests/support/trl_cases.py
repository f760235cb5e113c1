"""Runs a job with our trainer on ranks and with TRL's own in one process, and compares the two."""

import os
from dataclasses import replace

import pytest
import torch
import transformers
import trl
from cases import GLOBAL_BATCH, TOLERANCE, assert_same_run, finish, make_model
from emulated_fp8 import at_any_width
from releases import OUR_TRL
from trl_data import make_tokenizer, prompts, store
from trl_jobs import Job, length

# On a GPU, kernels would come from the Hub, and one process would draw a new head there and not on the host.
ON_ANY_DEVICE = {"model_init_kwargs": {"use_kernels": False, "device_map": None}}


def make_trainer(job, model, folder, tp=None):
    """Ours if `tp` is given. Otherwise TRL's, which takes each global batch in one piece."""
    library = trl if tp is None else OUR_TRL
    arguments = {
        "per_device_train_batch_size": GLOBAL_BATCH,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.5,
        "max_grad_norm": 0.5,
        "bf16": False,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **job.arguments,
    }
    if tp is not None:
        rows = job.micro_batch * int(os.environ["WORLD_SIZE"]) // tp
        arguments.update(per_device_train_batch_size=job.micro_batch, gradient_accumulation_steps=GLOBAL_BATCH // rows)
        arguments.update({"autotp_size": tp, **job.engine})
    args = getattr(library, f"{job.method}Config")(str(folder), **arguments)
    options = {"model": model, "train_dataset": job.data(), "eval_dataset": job.data(job.held_out, seed=1)}
    options |= job.needs() | job.options()
    trainer = job.trainer(getattr(library, f"{job.method}Trainer"))(args=args, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(job, model, folder, tp=None, **train_options):
    return finish(make_trainer(job, model, folder, tp), folder, **train_options)


def assert_same_logs(runs, reference, figures=Job.figures, are_resumed=False):
    keys = {key for entry in reference.logs for key in entry}
    if are_resumed:
        keys.remove("train_loss")  # the mean of a run's own steps
    assert set(figures) <= keys
    for logs in zip(reference.logs, *(run.logs for run in runs), strict=True):
        if 0 < abs(logs[0].get("rewards/margins", 0)) < 1e-6:  # the policy is still its reference, and rounding decides
            for entry in logs:
                entry.pop("rewards/accuracies", None)
    for key in sorted(keys):
        # The last two go by micro-batches.
        if not key.endswith(("runtime", "per_second", "step_time", "flos", "epoch")):
            exactly = key.endswith("num_tokens")
            expected = pytest.approx(reference.series(key), rel=0 if exactly else TOLERANCE, abs=1e-5)
            assert [run.series(key) for run in runs] == [expected] * len(runs), key


def with_exact_zeros(reference):
    """RLOO's loss is exactly 0 while its ratios are 1 and a step holds all completions of its prompts.

    TRL's two passes over a row can differ in the last bit of its log-probability, which is near -32. What that leaves
    of the loss is the reference's own error.
    """
    last_bit, logs = 32 * torch.finfo(torch.float32).eps, []
    for entry in reference.logs:
        zeros = {key: 0 for key in ("loss", "eval_loss") if key in entry and abs(entry[key]) < last_bit}
        logs.append(entry | zeros)
    return replace(reference, logs=logs)


def assert_same_training(job, runs, reference, start):
    expected = with_exact_zeros(reference) if job.method == "RLOO" else reference
    assert_same_run(runs, expected, start, zero_loss=job.zero_loss)


def assert_equals_trl(ranks, job, folder):
    """Every logged figure, and each exported weight's update."""
    model = store(folder / "model", job.family)
    runs = ranks.run(train, job, model, folder / "ranks", ranks.tp)
    reference = train(job, model, folder / "one")
    assert_same_logs(runs, reference, job.figures)
    assert_same_training(job, runs, reference, make_trainer(job, model, folder / "start").model)
    return runs, reference


def assert_follows_trl_in_bf16(ranks, run_alone, job, folder):
    """Beside one process in fp32, from weights that bf16 can hold. `run_alone` calls a function in that process."""
    make_model(job.family).bfloat16().float().save_pretrained(model := str(folder / "model"))
    make_tokenizer().save_pretrained(model)
    job = job.having(learning_rate=0.05, **ON_ANY_DEVICE)
    if "num_iterations" in job.arguments:  # a second pass's ratios would enlarge the rounding of the step before it
        job = job.having(num_iterations=1)
    runs = ranks.run(train, replace(job, engine=job.engine | {"bf16": True}), model, folder / "ranks", ranks.tp)
    reference, rounding = run_alone(train, job, model, folder / "one"), 4 * torch.finfo(torch.bfloat16).eps
    assert {weight.dtype for weight in runs[0].weights.values()} == {torch.bfloat16}
    for run in runs:
        assert run.series("grad_norm") == pytest.approx(reference.series("grad_norm"), rel=rounding)
        # Some losses are differences of terms near 1.
        assert run.series("loss") == pytest.approx(reference.series("loss"), rel=rounding, abs=rounding / 4)


def sampled(job, model, folder, **train_options):
    """What each rank has drawn from the model, and what it has then trained on."""
    drawn, trained = [], []

    def watching(base):
        class Watching(base):
            def _generate_single_turn(self, *args):
                drawn.append(super()._generate_single_turn(*args))
                return drawn[-1]

            def compute_loss(self, model, inputs, *args, **kwargs):
                trained.append([inputs[name].tolist() for name in ("completion_ids", "advantages")])
                return super().compute_loss(model, inputs, *args, **kwargs)

        return Watching

    def drawing(completion_ids, **_):  # on one rank of each group
        return (torch.tensor(length(completion_ids)) + torch.rand(len(completion_ids))).tolist()

    job = replace(job, trainer=watching, needs=lambda: {"reward_funcs": drawing})
    job = replace(job, data=lambda count=3, seed=0: prompts(1).select([0] * count))
    trainer = make_trainer(job, model, folder, 2)
    transformers.set_seed(0)  # as a script may, on all ranks
    with at_any_width():
        trainer.train(**train_options)
    return drawn, trained


def assert_groups_agree_and_replicas_differ(tp2xdp2, job, folder):
    job = job.having(eval_on_start=True, activation_checkpointing=True, **ON_ANY_DEVICE)
    first, peer, second, seconds_peer = tp2xdp2.run(sampled, job, store(folder / "model"), folder)
    assert (first, second) == (peer, seconds_peer)
    assert len(first[0]) == 2 + 3 + 2  # an evaluation, the steps, and another
    assert all(ours != theirs for ours, theirs in zip(first[0], second[0], strict=True))  # of one prompt
    assert len(set(map(str, first[0]))) == len(first[0])
