"""The seams of the core: one job, one plan, one record of the sharded model, and one object of state on a trainer."""

import logging
import pickle
from contextlib import redirect_stdout
from copy import deepcopy
from io import StringIO
from unittest.mock import patch

import pytest
import transformers
from cases import Case, make_model, make_trainer, train
from loops import Loop, run_loop
from transformers.trainer_utils import HPSearchBackend

from hf_autotp._upstream import hooks_of
from hf_autotp.engine.sharded_model import record_of
from hf_autotp.run import arguments
from hf_autotp.sharding import plan


def test_a_run_resolves_its_job_once_and_builds_its_plan_once(tp2, tmp_path):
    def script():
        with (
            patch.object(arguments, "resolve_config", wraps=arguments.resolve_config) as resolve,
            patch.object(plan, "Survey", wraps=plan.Survey) as survey,  # with which each plan starts
        ):
            train(Case(arguments={"save_strategy": "epoch"}, micro_batch=8), tmp_path / "trainer", 2)
            counts = resolve.call_count, survey.call_count
            run_loop(Loop(), tmp_path / "loop", 2)
        return *counts, survey.call_count

    assert tp2.run(script) == [(1, 1, 2)] * 2


def test_the_record_has_the_plan_the_shards_the_hooks_and_the_engine(tp2, tmp_path):
    def script():
        trainer = make_trainer(Case(micro_batch=8), tmp_path, 2)
        trainer.train()
        record, modules = record_of(trainer.model), list(trainer.model.modules())
        assert record.engine is trainer.model_wrapped
        assert record.plan.capabilities.sequence_parallel
        assert len(record.shardings) == sum(map(len, record.plan.specs().values())) > 20
        assert any(map(hooks_of, modules))
        record.hooks.remove_all()
        assert not any(map(hooks_of, modules))

    tp2.run(script)


def test_the_mixin_adds_one_object_of_state_to_a_trainer(tp2, tmp_path):
    def names(tp=None):
        trainer = make_trainer(Case(arguments={"save_strategy": "epoch"}, micro_batch=8), tmp_path / str(tp), tp)
        trainer.train()
        trainer.evaluate(trainer.train_dataset)
        return set(vars(trainer))

    assert tp2.run(names, 2)[0] - names() - set(dir(transformers.Trainer)) == {"_autotp"}


def test_arguments_and_a_model_without_tp_can_be_copied(dp2, tmp_path):
    def script():
        trainer = make_trainer(Case(), tmp_path, 1)
        args, model = pickle.loads(pickle.dumps(trainer.args)), deepcopy(trainer.model)
        assert record_of(model) is None
        assert not [name for name in args.to_dict() if name.startswith("_autotp")]
        return type(trainer)(model, args, trainer.data_collator, trainer.train_dataset).train().global_step

    assert dp2.run(script) == [3, 3]


def test_messages_follow_the_loggers_level(tp2, tmp_path):
    def output_at(level):
        logger = logging.getLogger("hf_autotp")
        logger.setLevel(level)
        with redirect_stdout(StringIO()) as output:
            train(Case(micro_batch=8), tmp_path, 2)
        logger.setLevel(logging.INFO)
        return output.getvalue()

    assert "hf_autotp: TP 2" in tp2.run(output_at, logging.INFO)[0]
    assert "hf_autotp" not in tp2.run(output_at, logging.WARNING)[0]


def test_a_hyperparameter_search_trains_each_trial_with_its_own_arguments(tp2, tmp_path):
    def losses(folder, tp=None):
        case = Case(micro_batch=4, options=lambda model: {"model": None, "model_init": lambda: make_model()})
        trainer, by_trial = make_trainer(case, folder, tp), []
        trainer.hp_search_backend = HPSearchBackend.WANDB  # whose trials are plain dicts
        with (  # in place of the two calls that would import it
            patch.object(transformers.Trainer, "_get_output_dir", return_value=str(folder)),
            patch("transformers.integrations.hp_params", dict),
        ):
            for rate in (0.5, 0.1):
                by_trial.append(trainer.train(trial={"learning_rate": rate}).training_loss)
        return by_trial

    expected = losses(tmp_path / "one")
    assert tp2.run(losses, tmp_path / "ranks", 2) == [pytest.approx(expected, rel=1e-4)] * 2
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)
