"""Scripts that are moved over with as few changes as people make."""

import os
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
import trl
from cases import (
    Case,
    Run,
    assert_equals_one_process,
    assert_same_run,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    rank,
    train,
    zero,
    zero3,
)
from interrupted import ADAMW, SAVES, assert_moves
from loops import Loop, run_loop
from safetensors.torch import load_file
from scripts import TwoHeads, assert_refused, l1_penalty, subclass, two_heads_case, warnings_of
from torch.nn.functional import cross_entropy, kl_div
from trl.models.utils import prepare_deepspeed

import hf_autotp
from hf_autotp.config.resolve import resolve_config
from hf_autotp.engine.zero3 import held_values
from hf_autotp.launch import rank_count

CASE = Case(micro_batch=2)


@pytest.mark.parametrize("call", ["train", "predict"])
def test_our_arguments_with_transformers_trainer_are_refused(tp2, call, tmp_path):
    def script():
        trainer = make_trainer(Case(trainer=lambda library: type("Theirs", (transformers.Trainer,), {})), tmp_path, 2)
        trainer.train() if call == "train" else trainer.predict(make_rows(11))

    assert_refused(tp2, "class MyTrainer(hf_autotp.AutoTPMixin, TheirTrainer)", script)


def as_accelerate_does(trainer, folder):
    accelerator = trainer.accelerator
    weights = accelerator.get_state_dict(trainer.model_wrapped)
    options = {"is_main_process": accelerator.is_main_process, "save_function": accelerator.save}
    accelerator.unwrap_model(trainer.model_wrapped).save_pretrained(folder, state_dict=weights, **options)


def on_the_first_rank(trainer, folder):
    weights = trainer.accelerator.get_state_dict(trainer.model)
    if rank() == 0:
        trainer.model.save_pretrained(folder, state_dict=weights)


ENDINGS = {
    "plain": lambda trainer, folder: trainer.model.save_pretrained(folder),
    "with a gathered state dict": lambda trainer, folder: trainer.model.save_pretrained(
        folder, state_dict=trainer.accelerator.get_state_dict(trainer.model)
    ),
    "with its own state dict": lambda trainer, folder: trainer.model.save_pretrained(
        save_directory=str(folder), state_dict=trainer.model.state_dict()
    ),
    "as accelerate does": as_accelerate_does,
    "on the first rank": on_the_first_rank,
}


def train_and_save(case, folder, tp=None):
    trainer = make_trainer(case, folder, tp)
    trainer.train()
    for name, ending in ENDINGS.items():
        ending(trainer, folder / name)
    return [Run(trainer.state.log_history, 0, folder / name) for name in ENDINGS]


@pytest.mark.parametrize("model", [partial(make_model, "smol"), lora_model], ids=["full", "LoRA"])
@pytest.mark.parametrize("engine", [zero(1), zero3()], ids=["1", "3"])
@pytest.mark.covering
def test_save_pretrained_writes_full_weights(tp2xdp2, engine, model, tmp_path):
    case = replace(CASE, model=model, engine=engine)
    runs = tp2xdp2.run(train_and_save, case, tmp_path / "ranks", 2)[0]
    for run, reference in zip(runs, train_and_save(case, tmp_path / "one"), strict=True):
        assert_same_run([run], reference, model())


def test_a_backbone_saves_itself_and_changed_shards_are_refused(tp2, tmp_path):
    def script():
        model = make_trainer(CASE, tmp_path, 2).model
        model.model.save_pretrained(tmp_path / "backbone")
        loaded = transformers.AutoModel.from_pretrained(tmp_path / "backbone")  # on each rank, at once
        torch.testing.assert_close(loaded.state_dict(), make_model().model.state_dict())
        model.save_pretrained(tmp_path, state_dict={name: each.half() for name, each in model.state_dict().items()})

    assert_refused(tp2, "accelerator.get_state_dict", script)


def test_the_model_inside_a_peft_model_saves_all_its_weights(tp2, tmp_path):
    def script():
        trainer = make_trainer(replace(CASE, model=lora_model), tmp_path, 2)
        trainer.model.get_base_model().save_pretrained(tmp_path / "ranks")

    tp2.run(script)
    lora_model().get_base_model().save_pretrained(tmp_path / "one")
    torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("ranks", "one")))


class OwnHead(torch.nn.Module):
    def __init__(self, family="llama"):
        super().__init__()
        self.backbone = make_model(family).base_model
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, 67)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.backbone(input_ids, attention_mask=attention_mask).last_hidden_state)
        return {
            "loss": cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]) + l1_penalty(self),
            "logits": logits,
        }


class AroundAdapters(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = lora_model(), torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, attention_mask, labels):
        return (self.scale * self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss,)


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = make_model().model, make_model("qwen3").model

    def forward(self, input_ids, attention_mask, labels):
        scores = self.first(input_ids).last_hidden_state * self.second(input_ids).last_hidden_state
        return {"loss": cross_entropy(scores.transpose(1, 2), labels.clamp(max=31))}


MODULES = {
    "a head of its own": OwnHead,
    "an untested family": partial(OwnHead, "bloom"),
    "around adapters": AroundAdapters,
    "two towers": TwoTowers,
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_around_transformers_models_is_sharded(tp2xdp2, name, tmp_path):
    case = replace(CASE, model=MODULES[name], arguments={"eval_strategy": "epoch"})
    case = replace(case, options=lambda model: {"eval_dataset": make_rows(3)})
    runs, reference = assert_equals_one_process(tp2xdp2, case, tmp_path)
    assert runs[0].held < 0.65 * reference.held


def test_such_a_module_resumes_on_another_layout_and_runs_in_a_loop(layouts, tmp_path):
    job = two_heads_case(lambda row: row % 2, rows=24, arguments={**ADAMW, **SAVES, "remove_unused_columns": False})
    assert_moves(layouts, replace(job, arguments=job.arguments | {"adam_epsilon": 1e-4}), "tp2", "tp4", tmp_path)
    loop = Loop(TwoHeads, job.data, collate=job.options(None)["data_collator"])
    split, whole = (layouts[name].run(run_loop, loop, tmp_path / name, layouts[name].tp) for name in ("tp2", "alone"))
    assert_same_run(split, whole[0], TwoHeads())


def test_a_module_without_a_transformers_model_is_refused(tp2, tmp_path):
    assert_refused(
        tp2, "no transformers model and holds none", train, Case(partial(torch.nn.Linear, 2, 2)), tmp_path, 2
    )


def test_auto_cannot_plan_for_such_a_module(tp2, tmp_path):
    case = Case(OwnHead, engine={"autotp_size": "auto"})
    assert_refused(tp2, "cannot plan for this model, so give a number", train, case, tmp_path, 2)


@pytest.mark.parametrize("layout", ["tp2", "alone"])
def test_a_compiled_model_is_sharded_and_stays_compiled(layouts, layout, tmp_path):
    ranks = layouts[layout]

    def script(tp):
        graphs = []
        compiled = torch.compile(make_model(), backend=lambda graph, inputs: graphs.append(graph) or graph)
        case = Case(lambda: compiled, partial(make_rows, 16), engine=zero(1), micro_batch=8)
        return train(case, tmp_path / "ranks", tp), len(graphs)

    run, graphs = ranks.run(script, ranks.tp)[0]
    assert graphs > 0
    assert_same_run([run], train(Case(data=partial(make_rows, 16)), tmp_path / "one"), make_model())


def test_a_sampler_that_cuts_the_rows_by_rank_is_warned_of(dp2, tmp_path):
    def sampler(self, inherited, *args):
        return list(range(rank(), len(self.train_dataset), 2))

    cutting = replace(CASE, trainer=subclass(_get_train_sampler=sampler))
    said = [dp2.run(warnings_of, train, case, tmp_path, 1)[0] for case in (cutting, CASE)]
    assert ["The sampler gives 12 of the data set's 24 rows" in each for each in said] == [True, False]


def test_a_second_base_of_the_arguments_keeps_its_defaults(tmp_path):
    @dataclass
    class Mixed(hf_autotp.TrainingArguments, trl.KTOConfig):
        logging_steps: float = 7

    ours, theirs = (kind(tmp_path, use_cpu=True) for kind in (Mixed, trl.KTOConfig))
    assert (ours.learning_rate, ours.logging_steps, ours.beta) == (1e-6, 7, theirs.beta)
    assert {key for key, value in vars(theirs).items() if repr(value) != repr(vars(ours)[key])} == {"logging_steps"}

    class Unmarked(hf_autotp.TrainingArguments, trl.KTOConfig):
        pass

    with pytest.raises(hf_autotp.RefusalError, match="Mark it as a @dataclass"):
        Unmarked(tmp_path)


@pytest.mark.parametrize(
    ("environment", "text"),
    [
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "2"}, "parallelism_config does"),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "1"}, r"RANK=\$SLURM_PROCID"),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, "srun has started 2 tasks"),
    ],
)
def test_a_launchers_settings_that_would_be_misread_are_refused(environment, text, tmp_path):
    with patch.dict(os.environ, environment), pytest.raises(hf_autotp.RefusalError, match=text):
        hf_autotp.TrainingArguments(tmp_path, autotp_size=1)


def test_slurms_variables_mean_nothing_in_a_batch_script_or_without_a_job(tmp_path):
    with patch.dict(os.environ, SLURM_PROCID="1", SLURM_NTASKS="2"):
        assert hf_autotp.TrainingArguments(tmp_path).deepspeed is None
    with patch.dict(os.environ, SLURM_PROCID="0", SLURM_NTASKS="8", ENVIRONMENT="BATCH"):
        assert rank_count() == 1


def distilling(self, inherited, model, inputs, **options):
    if not hasattr(self, "teacher"):
        teacher = make_model("smol", seed=5).eval()
        self.teacher = prepare_deepspeed(teacher, self.accelerator) if self.is_deepspeed_enabled else teacher
    outputs = model(**inputs)
    with torch.no_grad():
        target = self.teacher(input_ids=inputs["input_ids"]).logits.softmax(-1)
    return kl_div(outputs.logits.log_softmax(-1), target, reduction="batchmean")


@pytest.mark.parametrize("engine", [zero(1), zero3()], ids=["1", "3"])
def test_a_teacher_through_trls_prepare_deepspeed(tp2xdp2, engine, tmp_path):
    case = replace(CASE, engine=engine | {"loss_mean_over": "rows"}, trainer=subclass(compute_loss=distilling))
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def taught(library):
    class Taught(library.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.teacher = make_model("gpt_neox", seed=5)
            if library is hf_autotp:
                whole = self.teacher.num_parameters()
                assert hf_autotp.shard_frozen_model(self.teacher, self) is self.teacher
                assert sum(held_values(each).numel() for each in self.teacher.parameters()) < 0.6 * whole

        def compute_loss(self, model, inputs, **options):
            target = self.teacher(input_ids=inputs["input_ids"]).logits.softmax(-1)
            assert library is not hf_autotp or not (target.requires_grad or self.teacher.training)
            return kl_div(model(**inputs).logits.log_softmax(-1), target, reduction="batchmean")

    return Taught


@pytest.mark.parametrize("engine", [zero(1), zero3()], ids=["1", "3"])
@pytest.mark.covering("3")
def test_a_subclass_shards_its_own_teacher(tp2xdp2, engine, tmp_path):
    case = replace(CASE, engine=engine | {"loss_mean_over": "rows"}, trainer=taught)
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_without_the_engine_a_frozen_model_stays_whole_and_a_misuse_is_named(tmp_path):
    trainer = hf_autotp.Trainer(make_model(), hf_autotp.TrainingArguments(tmp_path))
    frozen = hf_autotp.shard_frozen_model(make_model(), trainer)
    assert (frozen.training, frozen.num_parameters(only_trainable=True)) == (False, 0)
    with pytest.raises(hf_autotp.RefusalError, match="Load a second copy"):
        hf_autotp.shard_frozen_model(trainer.model, trainer)
    with pytest.raises(TypeError, match="load_model"):
        hf_autotp.shard_frozen_model("a/name", trainer)
    with pytest.raises(TypeError, match="needs a trainer of hf_autotp's"):
        hf_autotp.shard_frozen_model(frozen, trainer.args)


def test_patterns_that_match_nothing_are_warned_of(tp2, tmp_path):
    def said(pattern):
        specs = {"layer_specs": [{"patterns": [pattern], "partition_type": "column"}]}
        engine = {"deepspeed": {"tensor_parallel": {"partition_config": specs}}, "autotp_check": False}
        return tp2.run(warnings_of, make_trainer, Case(engine=engine), tmp_path, 2)[0]

    assert "No pattern of tensor_parallel.partition_config" in said("q_proj")
    assert "No pattern" not in said(r".*q_proj\.weight$")


def test_sections_that_deepspeed_ignores_are_read_with_a_warning():
    extras = {
        "comms_config": {"verbose": False},
        "monitor_config": {"enabled": True, "csv_monitor": {"enabled": False}},
    }
    with pytest.warns(UserWarning, match="DeepSpeed ignores (comms|monitor)_config") as caught:
        assert resolve_config(zero(3)["deepspeed"] | extras, 2, 2) == resolve_config(zero(3)["deepspeed"], 2, 2)
    assert len(caught) == 2
