"""Families that get the tuned path from their structure and the dry run: those with mixers, and other newer ones."""

import sys
import warnings
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO
from unittest.mock import patch

import pytest
import torch
import transformers
from cases import (
    Case,
    assert_equals_one_process,
    assert_same_run,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    train,
    with_lora,
    zero,
    zero3,
)
from interrupted import JOB, assert_moves, changed
from models import MIXERS, MODELS, UNLISTED
from operations import Recorder
from releases import enable_checkpointing

from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.parallel import mixers
from hf_autotp.sharding import families
from hf_autotp.sharding.plan import build_plan
from hf_autotp.verify import trial

each_family = pytest.mark.parametrize("family", UNLISTED)
ROWS = partial(make_rows, 16, lengths=(7, 12, 3, 9))


def case_of(model, **settings):
    """Rows are padded on the left, where a mixer that does not zero the padding would carry it into the row."""
    collator = {"data_collator": partial(pad_rows, side="left")}
    return Case(
        model, partial(make_rows, 16, lengths=(7, 12)), options=lambda model: collator, micro_batch=8, **settings
    )


def summary_of(case, folder, tp=2):
    with redirect_stdout(StringIO()) as output:
        make_trainer(changed(case, max_steps=1), folder, tp).train()
    return output.getvalue()


@each_family
def test_it_equals_one_process_with_split_tokens_and_the_chunked_loss(tp2, family, tmp_path):
    case = case_of(partial(make_model, family))
    runs, reference = assert_equals_one_process(tp2, case, tmp_path)

    assert MODELS[family]["model_type"] not in families.FAMILIES
    assert max(run.held for run in runs) < 0.58 * reference.held
    summary = tp2.run(summary_of, case, tmp_path)[0]
    assert "sequence parallelism is on, the chunked loss is on, fused ops:" in summary
    assert "without" not in summary


@each_family
@pytest.mark.covering("olmo3", "nemotron_h", "qwen3.5", "gemma4")
def test_four_ranks_with_checkpointed_layers(tp4, family, tmp_path):
    case = Case(partial(make_model, family), ROWS, {"activation_checkpointing": True}, zero(2), micro_batch=4)
    runs, reference = assert_equals_one_process(tp4, case, tmp_path)
    assert max(run.held for run in runs) < 0.4 * reference.held


@each_family
@pytest.mark.covering("granite4", "qwen3_next")
def test_zero_3_and_then_another_layout(layouts, family, tmp_path):
    job = changed(JOB, max_steps=3, adam_epsilon=1e-4)
    job = replace(job, model=partial(make_model, family), engine=zero3(), micro_batch=4)
    assert_moves(layouts, job, "tp2xdp2", "tp4", tmp_path, engine=zero(1))


def with_lora_on_projections(family):
    """PEFT takes no adapter on the row layer of a Mamba2 mixer, which its kernel would skip."""
    model = make_model(family)
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    is_mamba = any(hasattr(module, "ssm_state_size") for module in model.modules())
    return with_lora(model, lora_alpha=1, target_modules=sorted(names - {"lm_head", "out_proj" if is_mamba else ""}))


@each_family
@pytest.mark.parametrize("engine", [zero(1), zero3()], ids="13")
@pytest.mark.covering("1-qwen3.5", "1-falcon_h1", "3-lfm2", "3-gemma4")
def test_lora(tp2, family, engine, tmp_path):
    assert_equals_one_process(tp2, case_of(partial(with_lora_on_projections, family), engine=engine), tmp_path)


@each_family
@pytest.mark.covering("qwen3.5", "nemotron_h", "lfm2", "gemma4")
def test_generation_and_all_outputs(tp4, family, tmp_path):
    batch = pad_rows(make_rows(3, lengths=(3, 7)), side="left")

    @torch.no_grad()
    def script(tp=None):
        model = make_trainer(Case(partial(make_model, family)), tmp_path, tp).model.eval()
        outputs = model(**batch, output_hidden_states=True, use_cache=False)
        options = {"attention_mask": batch["attention_mask"], "max_new_tokens": 5, "use_cache": True}
        return dict(outputs), [model.generate(batch["input_ids"], num_beams=beams, **options) for beams in (1, 2)]

    torch.testing.assert_close(tp4.run(script, 4), [script()] * 4, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", MIXERS)
@pytest.mark.covering("granite4")
def test_a_mixer_is_split_where_a_hook_keeps_the_tokens_whole(tp2, family, tmp_path):
    def model():
        model = make_model(family)
        model.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0].cumsum(1), *args[1:]))
        return model

    runs, reference = assert_equals_one_process(tp2, case_of(model), tmp_path)
    assert max(run.held for run in runs) < 0.58 * reference.held


def test_a_hook_that_comes_after_the_plan_is_warned_of(tp2, tmp_path):
    def script(is_hooked):
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer = make_trainer(Case(partial(make_model, "olmo3"), micro_batch=8), tmp_path, 2)
            if is_hooked:
                trainer.model.model.layers[1].register_forward_hook(lambda *_: None)
            trainer.train()
        return sum("sees only this rank's tokens" in str(warning.message) for warning in caught)

    assert [tp2.run(script, is_hooked) for is_hooked in (False, True)] == [[0, 0], [1, 1]]


def test_mamba_ssms_kernel_for_the_whole_mixer_is_not_called(tp2, tmp_path):
    """It would multiply by the row's weight itself. As on a GPU, the dry run's copy does not get it."""
    case = Case(partial(make_model, "granite4"), ROWS, micro_batch=4)

    def kernel(projected, *args, **kwargs):
        return kwargs["outproj_weight"].sum() * projected[..., :32] if len(projected) == 4 else None

    def script(folder, tp=None):
        mixers._calling_its_layers.cache_clear()
        with patch.object(sys.modules[type(case.model()).__module__], "mamba2_split_conv1d_scan_combined", kernel):
            return train(
                replace(case, arguments={"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}),
                folder,
                tp,
            )

    reference = train(case, tmp_path / "one")
    assert_same_run(tp2.run(script, tmp_path / "ranks", 2), reference, case.model())
    assert script(tmp_path / "with it").series("loss") != pytest.approx(reference.series("loss"), rel=1e-3)


def test_a_mixer_whose_forward_is_replaced_later_is_refused(tp2, tmp_path):
    def script():
        trainer = make_trainer(Case(partial(make_model, "qwen3.5")), tmp_path, 2)
        mixer = trainer.model.model.layers[0].linear_attn
        mixer.forward = partial(type(mixer).forward, mixer)
        trainer.train()

    for message in tp2.errors(script):
        assert "The forward of Qwen3_5GatedDeltaNet has been replaced" in message


def test_a_mixer_stays_whole_where_a_users_plan_leaves_its_layers_out():
    config = {"tensor_parallel": {"preset_model": "llama"}}
    assert (
        "whole on each rank: Qwen3_5GatedDeltaNet"
        in build_plan(make_model("qwen3.5"), 2, users_tp_specs(config)).remarks
    )


def test_a_mixer_with_fewer_heads_than_ranks_stays_whole():
    assert "whole on each rank: Qwen3_5GatedDeltaNet" in build_plan(make_model("qwen3.5"), 8).remarks


def test_a_norm_across_heads_exchanges_no_activations(tp2, tmp_path):
    def collectives(layers):
        model = partial(make_model, "olmo3", num_hidden_layers=layers, layer_types=["full_attention"] * layers)
        trainer = make_trainer(Case(model), tmp_path, 2)
        with Recorder() as recorder:  # which counts those of more than 100 values, and the batch has 66 tokens
            trainer.compute_loss(trainer.model.train(), pad_rows(make_rows(6))).backward()
        return recorder.collectives

    assert tp2.run(collectives, 3)[0] - tp2.run(collectives, 2)[0] == {"allgather": 6, "reduce_scatter": 4}


class ShiftingModel(transformers.Olmo3Model):
    """Adds to each token the one before it, between the last layer and the norm."""

    def __init__(self, config):
        super().__init__(config)
        self.layers[-1].forward = partial(self.shifted, self.layers[-1])

    @staticmethod
    def shifted(layer, *args, **kwargs):
        hidden = type(layer).forward(layer, *args, **kwargs)
        return hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1))


class ShiftingForCausalLM(transformers.Olmo3ForCausalLM):
    def __init__(self, config):
        torch.manual_seed(0)
        super().__init__(config)
        self.model = ShiftingModel(config)


def test_a_model_that_mixes_tokens_between_its_blocks_loses_only_sequence_parallelism(tp2xdp2, tmp_path):
    case = Case(partial(ShiftingForCausalLM, make_model("olmo3").config), micro_batch=4)
    assert build_plan(case.model(), 2).capabilities.sequence_parallel
    assert_equals_one_process(tp2xdp2, case, tmp_path)

    summary = tp2xdp2.run(summary_of, case, tmp_path)[0]
    assert "sequence parallelism is off, the chunked loss is on, fused ops: norms, RoPE, gated MLPs" in summary
    assert "without sequence parallelism: the gradient of" in summary


def test_an_extra_that_fails_on_one_rank_is_lost_on_all(tp2xdp2, tmp_path):
    case = Case(partial(make_model, "olmo3"), micro_batch=4)

    def script():
        failing = partial(patch.object, trial, "_try_chunked_loss", side_effect=trial.MismatchError("it rounds"))
        with failing() if torch.distributed.get_rank() > 1 else nullcontext():
            return make_trainer(case, tmp_path, 2)._autotp.sharded.plan.remarks

    assert tp2xdp2.run(script) == [["without the chunked loss: it rounds"]] * 4


def test_without_the_dry_run_an_unlisted_family_gets_nothing_that_needs_one(tp2, tmp_path):
    case = Case(partial(make_model, "qwen3.5"), engine={"autotp_check": False}, micro_batch=4)
    assert_same_run(tp2.run(train, case, tmp_path / "ranks", 2), train(case, tmp_path / "one"), case.model())
    summary = tp2.run(summary_of, case, tmp_path)[0]
    assert "sequence parallelism is off, the chunked loss is off" in summary
    assert "whole on each rank: Qwen3_5GatedDeltaNet" in summary


def test_dropout_after_a_row_layer_acts_on_the_ranks_sum(tp2, tmp_path):
    """On their terms, it would leave a value at zero only where both ranks had dropped it."""

    def dropped_part():
        model, outputs = make_trainer(Case(partial(make_model, "gpt2", resid_pdrop=0.5)), tmp_path, 2).model, []
        model.transformer.h[0].mlp.register_forward_hook(lambda module, args, output: outputs.append(output))
        model.train()(**pad_rows(make_rows(8)))
        return outputs[0].shape[:2], float((outputs[0] == 0).float().mean())

    assert tp2.run(dropped_part) == [((1, 44), pytest.approx(0.5, abs=0.06))] * 2


def test_a_model_that_drops_layers_keeps_its_tokens_whole():
    def plan(layerdrop):
        sizes = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        return build_plan(transformers.BertModel(transformers.BertConfig(**sizes, layerdrop=layerdrop)), 2)

    assert [plan(chance).capabilities.sequence_parallel for chance in (0.0, 0.1)] == [True, False]


@pytest.mark.parametrize(("family", "name"), [("olmo3", "self_attn.k_norm"), ("granite4", "mamba.norm")])
def test_a_norm_across_ranks_follows_a_forward_that_is_set_later(tp4, family, name, tmp_path):
    def trainer(library):
        class Patching(library.Trainer):
            def train(self):
                norm = self.model.model.layers[0].get_submodule(name)
                norm.forward = lambda *inputs: type(norm).forward(norm, *inputs).roll(1, -1)
                return super().train()

        return Patching

    assert_equals_one_process(tp4, Case(partial(make_model, family), ROWS, trainer=trainer, micro_batch=8), tmp_path)


class EarlyExit(torch.nn.Module):
    """A script's own module, which calls some of a model's layers and its final norm itself."""

    def __init__(self):
        super().__init__()
        self.backbone = make_model("ministral3", num_hidden_layers=3, use_cache=False).model

    def forward(self, input_ids, attention_mask, labels):
        hidden, positions = self.backbone.embed_tokens(input_ids), torch.arange(input_ids.size(1))[None]
        tables = self.backbone.rotary_emb(hidden, positions)
        for layer in self.backbone.layers[:2]:
            hidden = layer(hidden, position_embeddings=tables, position_ids=positions).cumsum(1)
        return {"loss": self.backbone.norm(hidden[:, -1]).sin().mean()}


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_layers_that_a_script_calls_itself_take_and_give_all_tokens(tp2, reentrant, tmp_path):
    def model():
        model = EarlyExit()
        if reentrant is not None:
            enable_checkpointing(model.backbone, {"use_reentrant": reentrant})
        return model

    assert build_plan(model(), 2).capabilities.sequence_parallel
    assert_equals_one_process(tp2, Case(model, micro_batch=8), tmp_path)


def test_one_rank_alone_can_read_hidden_states_through_the_final_norm(tp2, tmp_path):
    hidden = torch.randn(3, 5, 32)

    @torch.no_grad()
    def script():
        model = make_trainer(Case(), tmp_path, 2).model
        return model.model.norm(hidden) if torch.distributed.get_rank() == 0 else None

    torch.testing.assert_close(tp2.run(script)[0], make_model().model.norm(hidden))
