"""Each way of giving SFT its data, its loss and its model."""

from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers
import trl
from cases import assert_follows, assert_same_run, finish, make_model, zero, zero3
from commands import export
from trl_cases import assert_equals_trl, assert_same_logs, make_trainer, train
from trl_data import chats, completions, make_tokenizer, store
from trl_jobs import JOBS, lora

import hf_autotp.trl
from hf_autotp.deferred import Values
from hf_autotp.parallel import linear

JOB = JOBS["SFT"]
SELECTIVE = {"activation_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}}


def streamed(count=8, seed=0):
    """In full batches: TRL's own evaluation of a stream would count a short one as full."""
    return chats(2 * count, seed).to_iterable_dataset()


def counting_rows(prediction):
    return {"rows": len(prediction.predictions), "mean_logit": prediction.predictions[:, 0].mean()}


VARIANTS = {
    "completion-only loss": replace(JOB, data=completions),
    "assistant-only loss": replace(JOB, arguments={"assistant_only_loss": True}),
    "packing": replace(JOB, arguments={"packing": True, "max_length": 48, "assistant_only_loss": True}),
    "wrapped packing": replace(JOB, arguments={"packing": True, "packing_strategy": "wrapped", "max_length": 40}),
    "padding-free": replace(JOB, data=completions, arguments={"padding_free": True}),
    "a padding-free stream": replace(JOB, data=streamed, arguments={"padding_free": True, "max_steps": 2}),
    "dft, logged every other step": replace(JOB, arguments={"loss_type": "dft", "logging_steps": 2}),
    "label smoothing": replace(JOB, arguments={"label_smoothing_factor": 0.1}),
    "compute_metrics": replace(JOB, options=lambda: {"compute_metrics": counting_rows}),
    "checkpointed LoRA": replace(JOB, options=lora(), arguments={"activation_checkpointing": True}),
    "selective checkpointing": replace(JOB, arguments=SELECTIVE),
    "soft-capped logits": replace(JOB, family="gemma2"),
    "scaled logits": replace(JOB, family="granite"),
    "an unproven family": replace(JOB, family="gpt2"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.covering(
    "completion-only loss",
    "packing",
    "a padding-free stream",
    "label smoothing",
    "checkpointed LoRA",
    "soft-capped logits",
    "an unproven family",
)
def test_variants(tp2xdp2, variant, tmp_path):
    assert_equals_trl(tp2xdp2, VARIANTS[variant], tmp_path)


def test_a_routers_loss_on_four_ranks(tp4, tmp_path):
    """It is a statistic of each micro-batch, so the ranks take whole batches too."""
    _, reference = assert_equals_trl(tp4, replace(JOB, family="mixtral", micro_batch=8), tmp_path)
    assert all(reference.series("aux_loss"))


def with_entropy_bonus(base):
    class Exploring(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            outputs = model(**inputs, fused_lm_head=True)
            return loss - 3 * outputs.entropy.sum() / outputs.label_mask.sum()

    return Exploring


def test_a_subclass_gets_the_entropys_gradient(tp2, tmp_path):
    assert_equals_trl(tp2, replace(JOB, family="gemma2", trainer=with_entropy_bonus), tmp_path)


def with_new_template(job, folder):
    """Its tokenizer has two more tokens, and the chats use them."""
    source = make_tokenizer()
    source.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": ["<bot>"]})
    source.chat_template = source.chat_template.replace("<assistant>", "<bot>")
    source.save_pretrained(folder / "template")
    return replace(job, arguments={"chat_template_path": str(folder / "template")})


@pytest.mark.parametrize("family", ["llama", "smol"], ids=["untied", "tied"])
def test_added_tokens(tp2, family, tmp_path):
    runs, _ = assert_equals_trl(tp2, with_new_template(replace(JOB, family=family), tmp_path), tmp_path)
    assert len(runs[0].weights["model.embed_tokens.weight"]) == 128


@pytest.mark.parametrize("family", ["llama", "smol"], ids=["untied", "tied"])
@pytest.mark.parametrize(("layout", "engine"), [("tp2", zero(1)), ("tp2xdp2", zero3()), ("dp2", zero3())])
@pytest.mark.covering("tp2-engine0-tied")
def test_added_tokens_under_lora_train_and_merge(layouts, layout, engine, family, tmp_path):
    job = with_new_template(replace(JOB, family=family, options=lora(), engine=engine), tmp_path)
    if (layout, family) == ("dp2", "smol"):
        for error in layouts[layout].errors(train, job, store(tmp_path / "model", family), tmp_path, 1):
            assert "Use ZeRO stage 1 or 2, or set autotp_size above 1" in error
        return
    if family == "smol":  # TRL's own trainer fails here, so the one process is ours, on TRL's kernel and no engine
        job = replace(job, trainer=lambda base: hf_autotp.trl.SFTTrainer)
    runs, reference = assert_equals_trl(layouts[layout], job, tmp_path)
    assert runs[0].held < 0.65 * reference.held

    export("--merge", runs[0].folder, tmp_path / "merged")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    base.resize_token_embeddings(128)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    ids = torch.arange(60, 70)[None]
    torch.testing.assert_close(merged(ids).logits, peft.PeftModel.from_pretrained(base, runs[0].folder)(ids).logits)


def test_a_named_model_is_never_whole_and_nor_are_its_logits(tp2, tmp_path):
    def script(model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(linear, "gather_from_tp_region", None)
            patch.setattr(Values, "load", None)
            return train(replace(JOB, options=lora()), model, tmp_path, 2).series("eval_loss")

    assert len(tp2.run(script, store(tmp_path / "model"))[0]) == 1


def test_a_model_object_in_trls_default_precision(tp2, tmp_path):
    job = replace(JOB, options=lambda: {"processing_class": make_tokenizer()})
    default = replace(job, engine={"bf16": None, "activation_checkpointing": None})
    run, _ = tp2.run(train, default, make_model().bfloat16().float(), tmp_path, 2)
    assert_follows(run, train(job, make_model().bfloat16().float(), tmp_path / "one"), torch.bfloat16)


@pytest.mark.parametrize("kind", ["TRL's with a DeepSpeed config", "hf_autotp's plain ones"])
def test_other_arguments_classes(tp2, kind, tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.5, "logging_steps": 1, "bf16": False, "save_strategy": "no"}
    model = store(tmp_path / "model")

    def run(library, arguments, folder):
        return finish(library.SFTTrainer(model, arguments(str(folder), **settings), train_dataset=chats()), folder)

    if kind.startswith("TRL"):
        arguments = partial(trl.SFTConfig, deepspeed=zero(1)["deepspeed"] | {"tensor_parallel": {"autotp_size": 2}})
    else:
        arguments = partial(hf_autotp.TrainingArguments, autotp_size=2)
    runs, reference = tp2.run(run, hf_autotp.trl, arguments, tmp_path / "ranks"), run(trl, trl.SFTConfig, tmp_path)
    assert_same_run(runs, reference, make_model())
    assert runs[0].held < 0.6 * reference.held


def test_generation_after_training(tp2, tmp_path):
    def script(tp):
        trainer = make_trainer(JOB, str(tmp_path / "model"), tmp_path / str(tp), tp)
        trainer.train()
        return trainer.model.generate(torch.tensor([[3, 20, 4]]), max_new_tokens=5, do_sample=False).tolist()

    store(tmp_path / "model")
    assert tp2.run(script, 2) == [script(None)] * 2


@pytest.mark.full
def test_resuming_on_another_layout_goes_on_counting_tokens(tp2, tp2xdp2, tmp_path):
    job, model = replace(JOB, engine={"save_strategy": "steps", "save_steps": 2}), store(tmp_path / "model")
    tp2.run(train, job, model, tmp_path / "first", 2)
    checkpoint = str(tmp_path / "first/checkpoint-2")
    runs = tp2xdp2.run(train, job, model, tmp_path / "second", 2, resume_from_checkpoint=checkpoint)
    reference = train(job, model, tmp_path / "one")
    assert_same_run(runs, reference, make_model())
    for run in (*runs, reference):
        del run.logs[-1]  # whose train_loss covers the steps since the start of the process
    assert_same_logs(runs, reference)
