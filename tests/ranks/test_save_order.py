"""Checkpoints come before evaluation, and still end up as those of one process do."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from background_saves import MODES, assert_whole, in_mode, slowly
from cases import assert_same_run, finish, make_trainer, on, rank, train
from interrupted import EVALUATES, JOB, changed, checkpoints, overwrite, resume
from processes import Ranks
from safetensors.torch import load_file

SCORES = {1: 3, 2: 5, 3: 9, 4: 7, 5: 4, 6: 6}


def scored(case, **arguments):
    """Its metric is best at step 3, and among the even steps at step 4."""

    def trainer(library):
        class Scored(library.Trainer):
            def evaluation_loop(self, *args, **kwargs):
                output = super().evaluation_loop(*args, **kwargs)
                output.metrics["eval_score"] = SCORES[self.state.global_step]
                return output

        return Scored

    return replace(changed(case, metric_for_best_model="score", **arguments), trainer=trainer)


@pytest.mark.parametrize(
    ("saves", "evaluations", "steps"),
    [("steps", "steps", [2, 4, 6]), ("epoch", "epoch", [3, 6]), ("epoch", "steps", [6]), ("steps", "epoch", [6])],
)
@pytest.mark.covering("steps-steps-steps0", "epoch-epoch-steps1")
def test_the_checkpoint_is_whole_before_evaluation_starts(tp2, saves, evaluations, steps, tmp_path):
    def script():
        trainer = make_trainer(changed(JOB, save_strategy=saves, eval_strategy=evaluations, eval_steps=2), tmp_path, 2)
        evaluate, found = trainer.evaluate, []

        def looking(**options):
            if (checkpoint := tmp_path / f"checkpoint-{trainer.state.global_step}").exists():
                assert_whole(checkpoint)
                found.append(trainer.state.global_step)
            return evaluate(**options)

        trainer.evaluate = looking
        trainer.train()
        return found

    assert tp2.run(script) == [steps, steps]
    assert_whole(tmp_path / "checkpoint-6")


def outcome(case, folder, tp):
    """The run, and what it leaves behind."""
    saves = []
    trainer = make_trainer(changed(case, lambda: [on("on_save", lambda: saves.append(1))]), folder, tp)
    run = finish(trainer, folder)
    states = {name: json.loads((folder / name / "trainer_state.json").read_text()) for name in checkpoints(folder)}
    kept = {
        name: (
            state["best_metric"],
            state["best_model_checkpoint"] and str(Path(state["best_model_checkpoint"]).relative_to(folder)),
            [entry["step"] for entry in state["log_history"] if "eval_loss" in entry],
        )
        for name, state in states.items()
    }
    return run, (kept, len(saves), Path(trainer.state.best_model_checkpoint).relative_to(folder))


@pytest.mark.parametrize(
    "arguments",
    [
        {**EVALUATES, "load_best_model_at_end": True},
        {**EVALUATES, "load_best_model_at_end": True, "save_total_limit": 1},
        {**EVALUATES, "eval_steps": 1, "save_steps": 1, "save_total_limit": 3},
        {**EVALUATES, "eval_steps": 1, "save_strategy": "best", "load_best_model_at_end": True},
        {**EVALUATES, "eval_steps": 3, "save_strategy": "epoch", "save_total_limit": 2},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
    ],
)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.covering("foreground-arguments0", "foreground-arguments4", "background-arguments1")
def test_the_same_checkpoints_are_kept_as_in_one_process(tp2, arguments, mode, tmp_path):
    job = in_mode(scored(JOB, **arguments), mode)
    reference, expected = outcome(job, tmp_path / "one", None)
    for run, left in tp2.run(slowly, outcome, job, tmp_path / "ranks", 2):
        assert left == expected
        assert_same_run([run], reference, job.model())


@pytest.fixture(scope="module")
def moved_run(layouts, tmp_path_factory):
    """A job, and its output folder at another path than the one that its checkpoints name."""
    job, folder = scored(JOB, **EVALUATES, load_best_model_at_end=True), tmp_path_factory.mktemp("best")
    layouts["tp2"].run(train, job, folder / "first", 2)
    return job, (folder / "first").rename(folder / "moved")


@pytest.mark.parametrize("layout", ["tp2", "tp2xdp2", "tp4", "dp2"])
@pytest.mark.covering("tp2xdp2")
def test_the_best_model_is_loaded_on_every_layout_even_from_another(layouts, layout, moved_run, tmp_path):
    job, moved = moved_run
    best = load_file(moved / "checkpoint-4/model.safetensors")
    ranks = layouts[layout]

    carried = ranks.run(resume, job, tmp_path / "carried", ranks.tp, moved / "checkpoint-6")[0]
    torch.testing.assert_close(carried.weights, best, rtol=0, atol=0)
    own = ranks.run(train, job, tmp_path / "own", ranks.tp)[0]
    torch.testing.assert_close(own.weights, load_file(tmp_path / "own/checkpoint-4/model.safetensors"), rtol=0, atol=0)


def test_a_damaged_best_checkpoint_is_refused_and_the_last_is_kept(tp2, tmp_path):
    def damage():
        if rank() == 0:
            overwrite(tmp_path / "checkpoint-4/global_step4/mp_rank_01_model_states.pt")

    job = scored(JOB, **EVALUATES, load_best_model_at_end=True, save_total_limit=1)
    for message in tp2.errors(train, changed(job, lambda: [on("on_step_end", damage, 6)]), tmp_path, 2):
        assert "is damaged: global_step4/mp_rank_01_model_states.pt" in message
    assert_whole(tmp_path / "checkpoint-6")


@pytest.mark.full
def test_saving_the_best_waits_for_a_rank_whose_evaluation_outlasts_ddp_timeout(tmp_path):
    def dawdle():
        if rank() == 1:
            time.sleep(13)
            assert checkpoints(tmp_path) == []

    job = scored(JOB, **EVALUATES, save_strategy="best", max_steps=2, ddp_timeout=10)
    with Ranks(2) as ranks:
        ranks.run(train, changed(job, lambda: [on("on_evaluate", dawdle)]), tmp_path, 2)
    assert_whole(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("accumulation", ["bf16", "fp32"])  # DeepSpeed has another optimizer class for the second
@pytest.mark.full
def test_the_best_model_is_loaded_in_bf16(tp2, accumulation, tmp_path):
    config = {"data_types": {"grad_accum_dtype": accumulation}}
    job = scored(JOB, **EVALUATES, load_best_model_at_end=True, bf16=True, deepspeed=config)
    run = tp2.run(train, job, tmp_path, 2)[0]
    torch.testing.assert_close(run.weights, load_file(tmp_path / "checkpoint-4/model.safetensors"), rtol=0, atol=0)


def test_rotation_spares_the_new_checkpoint_among_those_of_a_longer_run(tp2, tmp_path):
    tp2.run(train, JOB, tmp_path, 2)
    tp2.run(train, changed(JOB, max_steps=1, save_total_limit=1), tmp_path, 2)
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_the_files_of_a_subclass_are_part_of_the_checkpoint(tp2, tmp_path):
    class Theirs(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            for name in ("everyones.txt", f"rank{rank()}.txt"):
                (folder / name).write_text(str(rank()))

    job = replace(JOB, trainer=lambda library: type("Mine", (library.AutoTPMixin, Theirs), {}))
    tp2.run(train, job, tmp_path, 2)
    assert_whole(tmp_path / "checkpoint-6")
    assert [path.read_text() for path in sorted(tmp_path.glob("checkpoint-6/*.txt"))] == ["0", "0", "1"]


@pytest.mark.parametrize("mode", MODES)
def test_a_file_that_on_save_rewrites_is_not_damage(tp2, mode, tmp_path):
    def rewrite():
        if rank() == 0:
            (tmp_path / "checkpoint-2/config.json").write_text("{}")

    tp2.run(slowly, train, changed(in_mode(JOB, mode), lambda: [on("on_save", rewrite, 2)]), tmp_path, 2)
    assert (tmp_path / "checkpoint-2/config.json").read_text() == "{}"
    assert_whole(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("mode", MODES)
def test_on_save_may_move_the_checkpoint_away(tp2, mode, tmp_path):
    def archive():
        if rank() == 0:
            (tmp_path / "checkpoint-2").rename(tmp_path / "archived")

    tp2.run(slowly, train, changed(in_mode(JOB, mode), lambda: [on("on_save", archive, 2)]), tmp_path, 2)
    assert checkpoints(tmp_path) == ["checkpoint-4", "checkpoint-6"]
    assert_whole(tmp_path / "archived")
