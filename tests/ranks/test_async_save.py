"""A save in the background gives the files of an ordinary one, and all that needs them waits."""

import re
import shutil
import warnings
from contextlib import chdir, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import deepspeed
import pytest
import torch
import transformers
import trl_cases
from background_saves import (
    ASYNC,
    assert_same_checkpoints,
    assert_saves_as_in_the_foreground,
    assert_whole,
    catching_up,
    in_mode,
    slowest_disk,
    slowly,
)
from cases import (
    OFFLOAD_BOTH,
    OFFLOAD_OPTIMIZER,
    assert_same_run,
    lora_model,
    make_model,
    make_trainer,
    on,
    rank,
    train,
    zero,
    zero3,
)
from interrupted import DROPPING_JOB, EVALUATES, JOB, changed, checkpoints, partly_frozen, resume
from loops import ADAMW, Loop, run_loop, start, train_on
from releases import needs_our_trl
from trl_data import store
from trl_jobs import JOBS

import hf_autotp
from hf_autotp import hardware
from hf_autotp.checkpoint import snapshot
from hf_autotp.checkpoint.snapshot import Snapshot
from hf_autotp.planner.memory import save_buffer_bytes
from hf_autotp.planner.sizes import measure_shards
from hf_autotp.planner.terms import Workload
from hf_autotp.sharding.plan import build_plan
from hf_autotp.training.async_saving import _obstacle_in
from hf_autotp.training.planner_inputs import choice_of

EVALUATED = changed(DROPPING_JOB, **EVALUATES)
BACKGROUND = in_mode(EVALUATED)
VARIANTS = {
    "plain": EVALUATED,
    "bf16": changed(EVALUATED, bf16=True),
    "optimizer offload": replace(EVALUATED, model=partly_frozen, engine=zero(2, **OFFLOAD_OPTIMIZER)),
    "zero3": replace(EVALUATED, model=partly_frozen, engine=zero3()),
    "zero3 with offload": replace(EVALUATED, engine=zero3(**OFFLOAD_BOTH)),
    "frozen weights": replace(EVALUATED, model=partly_frozen),
    "lora": replace(EVALUATED, model=lora_model),
    "experts": replace(EVALUATED, model=partial(make_model, "qwen3_moe")),
    "several files": replace(EVALUATED, engine={"max_shard_size": "20KB"}),
    "only the model": changed(EVALUATED, save_only_model=True),
    "loader workers": changed(EVALUATED, dataloader_num_workers=1, dataloader_multiprocessing_context="fork"),
    "8-bit moments": changed(EVALUATED, optim="adamw_bnb_8bit"),
    "by epoch": changed(EVALUATED, save_strategy="epoch", eval_steps=3),
    "the best": changed(EVALUATED, save_strategy="best", metric_for_best_model="loss", greater_is_better=True),
}


def train_with_small_buffers(job, folder, tp):
    # Tensors then span several buffers. ZeRO-3 stores numbers that it counts through the life of the process.
    with patch.object(snapshot, "CHUNK_BYTES", 2**12), patch.object(deepspeed.zero.Init, "param_id", 0):
        return train(job, folder, tp)


@pytest.mark.parametrize("layout", ["tp2", "tp2xdp2", "dp2"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering("bf16-tp2xdp2", "optimizer offload-tp2", "zero3-dp2", "lora-tp2", "by epoch-tp2")
def test_the_files_are_those_of_a_save_in_the_foreground(layouts, layout, variant, tmp_path):
    assert_saves_as_in_the_foreground(layouts[layout], VARIANTS[variant], tmp_path, train_with_small_buffers)


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
@pytest.mark.covering("GRPO")
@needs_our_trl
def test_trls_trainers_save_the_same_files(tp2, method, tmp_path):
    job = JOBS[method].having(generation_batch_size=16) if method == "GRPO" else JOBS[method]
    model = store(tmp_path / "model", job.family)
    saving = replace(job, engine={"save_strategy": "steps", "save_steps": 1})
    assert_saves_as_in_the_foreground(tp2, saving, tmp_path, lambda job, *place: trl_cases.train(job, model, *place))


@pytest.mark.parametrize("keep", [None, 2])
@pytest.mark.covering("2")
def test_a_loop_saves_the_same_files(tp2, keep, tmp_path):
    def script(folder, **options):
        torch.manual_seed(0)
        return run_loop(Loop(optimizer=ADAMW), folder, 2, keep=keep, **options)  # whose client state grows

    tp2.run(script, tmp_path / "foreground")
    tp2.run(slowly, script, tmp_path / "background", **ASYNC)
    assert_same_checkpoints(tmp_path / "background", tmp_path / "foreground")


@pytest.mark.full
def test_it_resumes_on_another_layout_and_equals_one_process(tp2, dp2, tmp_path):
    tp2.run(slowly, train, in_mode(JOB), tmp_path / "first", 2)
    runs = dp2.run(resume, in_mode(JOB), tmp_path / "second", 1, tmp_path / "first/checkpoint-2")
    assert_same_run(runs, train(JOB, tmp_path / "one"), JOB.model())


class Looking(transformers.TrainerCallback):
    """Notes the checkpoints that there are at each event."""

    def __init__(self):
        self.seen, self.step = [], 0

    def on_step_end(self, args, state, control, **kwargs):
        self.step = state.global_step

    def on_evaluate(self, args, state, control, **kwargs):
        self.seen.append(("evaluate", self.step, Path(args.output_dir, f"checkpoint-{self.step}").exists()))

    def on_save(self, args, state, control, **kwargs):
        assert_whole(Path(args.output_dir, f"checkpoint-{state.global_step}"))
        self.seen.append(("save", self.step, state.global_step))


def events_of(job, folder, callbacks=list):
    looking = Looking()
    train(changed(job, lambda: [looking, *callbacks()]), folder, 2)
    return looking.seen


def test_on_a_slow_disk_on_save_and_the_next_save_wait_but_evaluation_does_not(tp2, tmp_path):
    expected = [("evaluate", 2, False), ("save", 4, 2), ("evaluate", 4, False), ("save", 6, 4), ("save", 6, 6)]
    assert tp2.run(slowly, events_of, BACKGROUND, tmp_path) == [[*expected, ("evaluate", 6, True)]] * 2


def test_on_save_comes_at_the_end_of_the_first_step_after_the_write(tp2, tmp_path):
    for seen in tp2.run(slowly, events_of, in_mode(JOB), tmp_path, lambda: [catching_up()]):
        assert seen == [("save", 3, 2), ("save", 5, 4), ("save", 6, 6)]


def test_the_end_of_training_waits(tp2, tmp_path):
    def script():
        trainer = make_trainer(changed(in_mode(JOB), lambda: [looking], save_total_limit=1), tmp_path, 2)
        trainer.add_callback(on("on_step_end", lambda: vars(trainer.control).update(should_training_stop=True), 5))
        trainer.train()
        return looking.seen, checkpoints(tmp_path)

    looking = Looking()
    assert tp2.run(slowly, script) == [([("save", 4, 2), ("save", 5, 4)], ["checkpoint-4"])] * 2


def test_rotation_waits_for_the_new_checkpoint(tp2, tmp_path):
    def script():
        seen = []
        look = on("on_step_end", lambda: seen.append(checkpoints(tmp_path)), 5)
        train(changed(BACKGROUND, lambda: [look], save_total_limit=1), tmp_path, 2)
        return seen

    assert tp2.run(slowly, script) == [[["_staging", "checkpoint-2"]]] * 2
    assert checkpoints(tmp_path) == ["checkpoint-6"]


def test_a_file_that_a_script_puts_into_the_unnamed_checkpoint_is_kept(tp2, tmp_path):
    def script():
        engine, _, loader, _ = start(Loop(), 2, **ASYNC)
        any(train_on(batch, engine, []) for batch in loader)
        for file in ("first.txt", "second.txt"):  # the second save replaces the first
            path = engine.save_checkpoint(tmp_path)
            if engine.is_main_process:
                path.mkdir(exist_ok=True)
                (path / file).write_text("mine")
            engine.mesh.barrier("go on")
            engine.wait_for_checkpoint()
            assert [each.name for each in path.glob("*.txt")] == [file]
        return engine.load_checkpoint(tmp_path)[0]

    assert tp2.run(slowly, script) == [str(tmp_path / "checkpoint-1")] * 2


def test_a_loop_may_change_its_directory_and_its_client_state_during_the_write(tp2, tmp_path):
    def script():
        engine, average = start(Loop(), 2, **ASYNC)[0], torch.arange(6.0)
        with chdir(tmp_path):
            engine.save_checkpoint("out", client_state={"average": average, "part": average[2:4]}, keep=1)
        average.zero_()
        return engine.load_checkpoint(tmp_path / "out")[1]

    for state in tp2.run(slowly, script):
        assert (state["average"].tolist(), state["part"].tolist()) == ([0, 1, 2, 3, 4, 5], [2, 3])


def test_one_rank_of_a_loop_may_wait_alone(tp2, tmp_path):
    def script():
        engine, _, loader, _ = start(Loop(), 2, **ASYNC)
        for batch in loader:
            if train_on(batch, engine, []):
                path = engine.save_checkpoint(tmp_path / "out")
                if engine.is_main_process:
                    engine.wait_for_checkpoint()
                    shutil.copytree(path, tmp_path / "copies" / path.name)
        engine.wait_for_checkpoint()

    tp2.run(script)
    assert_same_checkpoints(tmp_path / "copies", tmp_path / "out")


def test_a_loop_holds_its_folder_only_until_the_write_is_done(tp2, tmp_path):
    def script():
        for _ in range(2):
            engines.append(start(Loop(), 2, **ASYNC)[0])
            engines[-1].save_checkpoint(tmp_path)
        return engines[0].load_checkpoint(tmp_path)[0]

    engines = []
    assert tp2.run(slowly, script) == [str(tmp_path / "checkpoint-0")] * 2


def test_a_save_that_a_script_asks_for_is_whole_at_once(tp2, tmp_path):
    def script():
        def save():
            trainer._save_checkpoint(trainer.model_wrapped, None)
            assert_whole(tmp_path / "checkpoint-3")

        trainer = make_trainer(changed(in_mode(JOB), lambda: [on("on_step_end", save, 3)]), tmp_path, 2)
        trainer.train()

    tp2.run(slowly, script)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-3", "checkpoint-4", "checkpoint-6"]


class ExportingAdapter(transformers.TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        kwargs["model"].state_dict()


class Stopping(transformers.TrainerCallback):
    def on_save(self, args, state, control, model=None, **kwargs):
        control.should_training_stop = state.global_step == 6


def adding_files(library):
    class AddingFiles(library.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            assert_whole(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"))

    return AddingFiles


def on_one_rank(owner, name, **stand_in):
    return lambda: patch.object(owner, name, **stand_in if rank() == 1 else {"new": getattr(owner, name)})


OBSTACLES = {
    r"buffers need [\d.e-]+ GiB of host memory on \S+, which has room for [\d.e-]+\. Give": (
        BACKGROUND,
        on_one_rank(hardware, "free_host_bytes", return_value=100_000),
    ),
    r"buffers could not be made \(out of memory\)": (
        BACKGROUND,
        on_one_rank(Snapshot, "_add_chunk", side_effect=RuntimeError("out of memory\nSearch for more")),
    ),
    "ExportingAdapter.on_save uses model": (changed(BACKGROUND, lambda: [ExportingAdapter()] * rank()), nullcontext),
    "Stopping.on_save uses should_training_stop": (changed(BACKGROUND, lambda: [Stopping()]), nullcontext),
    "AddingFiles._save_checkpoint may need": (replace(BACKGROUND, trainer=adding_files), nullcontext),
}


@pytest.mark.parametrize("reason", OBSTACLES, ids=["no room", "no pinning", "model", "control", "subclass"])
@pytest.mark.covering("no room", "model", "subclass")
def test_what_stands_in_the_way_is_told_at_the_start_and_saves_are_in_the_foreground(tp2, reason, tmp_path):
    job, obstacle = OBSTACLES[reason]

    def script():
        trainer, told = make_trainer(job, tmp_path, 2), []
        trainer.add_callback(on("on_train_begin", lambda: told.extend(str(each.message) for each in caught)))
        with obstacle(), slowest_disk() as held, warnings.catch_warnings(record=True, action="always") as caught:
            trainer.train()
        return [message for message in told if "autotp_async_save is off" in message], held

    ((warning,), held), second = tp2.run(script)
    assert re.search(reason, warning)
    assert (held, second) == ([], ([], []))
    assert_whole(tmp_path / "checkpoint-2")


class Uploading(transformers.TrainerCallback):
    def on_save(self, args, state, control, model=None, **kwargs):
        print(args.output_dir, {"type": "model"})


def test_a_callback_that_only_sends_the_files_stands_in_no_ones_way(tp2, tmp_path):
    def script():
        trainer = make_trainer(changed(in_mode(JOB), lambda: [Uploading()]), tmp_path, 2)
        trainer.add_callback(object.__new__(transformers.integrations.ClearMLCallback))  # which has `clearml.model`
        return _obstacle_in(trainer)

    assert tp2.run(script) == [None, None]


@pytest.mark.parametrize("variant", ["bf16", "zero3", "frozen weights", "lora"])
@pytest.mark.covering("bf16")
def test_the_buffers_are_made_once_and_the_planner_knows_their_size(tp2xdp2, variant, tmp_path):
    job, chunk = in_mode(VARIANTS[variant]), 2**10

    def script():
        trainer, buffers = make_trainer(changed(job, eval_strategy="no"), tmp_path, 2), []

        def note_buffers():
            buffers.append([each.data_ptr() for each in trainer._autotp.checkpointer._snapshot._chunks])

        trainer.add_callback(on("on_step_end", note_buffers))
        with patch.object(snapshot, "CHUNK_BYTES", chunk), patch.object(snapshot, "_ALIGNMENT", 1):
            trainer.train()
        assert buffers[2] == buffers[-1]
        assert len(buffers[0]) == pytest.approx(len(buffers[-1]), rel=0.05, abs=1)
        assert not trainer._autotp.checkpointer.has_background
        return chunk * len(buffers[-1]), choice_of(trainer._autotp.job, trainer.args), trainer._autotp.job.dtype

    sizes, (choice, *_), (dtype, *_) = zip(*tp2xdp2.run(script), strict=True)
    model = job.model()
    workload = Workload(1, 8, dtype.itemsize, async_save=True)
    planned = save_buffer_bytes(measure_shards(model, build_plan(model, 2)), workload, choice, ranks=4)
    assert planned == pytest.approx(sum(sizes), rel=0.1)


def test_the_setting_needs_the_engine_and_a_boolean(tmp_path):
    with pytest.raises(hf_autotp.RefusalError, match="autotp_async_save needs the engine"):
        hf_autotp.TrainingArguments(tmp_path, **ASYNC)
    with pytest.raises(hf_autotp.RefusalError, match=r"autotp_async_save is 'no'\. Give True or False"):
        hf_autotp.initialize(model=make_model(), autotp_async_save="no")
