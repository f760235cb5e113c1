"""Declared plans, and the two comparisons that catch a wrong one: at start-up, and in `hf-autotp check`."""

import json
import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import commands
import pytest
import torch
import transformers
from cases import Case, assert_equals_one_process, assert_same_run, finish, make_model, make_trainer, train, zero3
from commands import output_of, start
from models import MODELS
from processes import start_fork_server
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES
from trl.models.utils import prepare_deepspeed

import hf_autotp
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.parallel.linear import GatheringLinear
from hf_autotp.sharding import families
from hf_autotp.sharding.model_configs import ModelSource
from hf_autotp.sharding.plan import build_plan
from hf_autotp.sharding.styles import STYLES
from hf_autotp.verify import dry_run
from hf_autotp.verify.tiny_model import build_tiny_model

# It runs without an error, and pairs each gate with the wrong features.
WRONG_PLAN = {"mlp.gate_up_proj": "colwise"}
PHI3 = partial(make_model, "phi3")


@contextmanager
def registered(*declaration, **options):
    with patch.dict(families._registered):
        hf_autotp.register_family(*declaration, **options)
        yield


def test_a_wrong_plan_stops_the_run_with_the_weights_name_and_leaves_the_model(tp2xdp2, tmp_path):
    def script():
        model = PHI3()
        with registered("phi3", WRONG_PLAN), pytest.raises(ValueError, match=r"gradient of model\.layers\.\d\.mlp\."):
            make_trainer(Case(lambda: model), tmp_path, 2)
        return train(Case(lambda: model), tmp_path, 2)

    assert_same_run(tp2xdp2.run(script), train(Case(PHI3), tmp_path / "one"), PHI3())


def test_a_flag_turns_the_comparison_off(tp2, tmp_path):
    def script():
        with registered("phi3", WRONG_PLAN):
            config = {
                "train_micro_batch_size_per_gpu": 1,
                "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
            }
            with pytest.raises(ValueError, match="is not proven"):
                hf_autotp.initialize(model=PHI3(), config=config, autotp_size=2)
            hf_autotp.initialize(model=PHI3(), config=config, autotp_size=2, autotp_check=False)
            return train(Case(PHI3, engine={"autotp_check": False}), tmp_path, 2)

    assert tp2.run(script)[0].series("loss") != pytest.approx(train(Case(PHI3), tmp_path).series("loss"), rel=1e-3)


def test_a_plan_that_crashes_is_refused_with_the_modules_name(tp2, tmp_path):
    def script():
        with registered("trocr"):  # in place of the declaration that it needs
            config = transformers.TrOCRConfig(vocab_size=67, d_model=32, decoder_layers=1, decoder_attention_heads=4)
            make_trainer(Case(partial(transformers.TrOCRForCausalLM, config)), tmp_path, 2)

    for message in tp2.errors(script):
        assert "the split model fails in model.decoder.layers.0.self_attn" in message


@pytest.mark.parametrize(
    ("plan", "sequence_parallel"),
    [({"mlp.*": "colwise_gather_output"}, True), ({"mlp": "replicate"}, False), ({}, True)],
)
def test_a_right_declaration_is_followed(tp2, plan, sequence_parallel, tmp_path):
    def script():
        with registered("apertus", plan, sequence_parallel=True):
            return train(case, tmp_path / "ranks", 2), build_plan(case.model(), 2).capabilities.sequence_parallel

    case = Case(partial(make_model, "apertus"), micro_batch=4)
    runs, verdicts = zip(*tp2.run(script), strict=True)
    reference = train(case, tmp_path / "one")
    assert_same_run(runs, reference, case.model())
    assert verdicts == (sequence_parallel,) * 2
    assert (runs[0].held > 0.6 * reference.held) == ("mlp" in plan)


class FusedMLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w13, self.out = torch.nn.Linear(32, 96), torch.nn.Linear(48, 32)

    def forward(self, hidden):
        return self.out(torch.nn.functional.glu(self.w13(hidden)))


class FusedLlama(transformers.LlamaForCausalLM):
    def __init__(self, config):
        torch.manual_seed(0)
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = FusedMLP()


def test_a_users_own_module_is_split_once_it_is_declared(tp2, tmp_path):
    def script():
        with registered("llama", {"mlp.w13": "packed_colwise", "mlp.out": "rowwise"}, sequence_parallel=True):
            return train(case, tmp_path / "ranks", 2)

    case = Case(partial(FusedLlama, make_model().config), micro_batch=4)
    runs, reference = tp2.run(script), train(case, tmp_path / "one")
    assert_same_run(runs, reference, case.model())
    assert runs[0].held < 0.52 * reference.held
    assert build_plan(case.model(), 2).remarks == ["whole on each rank: FusedMLP"]


@pytest.mark.parametrize(
    ("declaration", "error", "message"),
    [
        (("phi3", {"mlp": "columnwise"}), ValueError, "gives mlp the style 'columnwise'. Use one of colwise"),
        ((transformers.Phi3Config, {}), TypeError, "Give the text that config.model_type holds"),
        (("phi3", ["mlp"]), TypeError, "plan is .* Give a dict"),
    ],
)
def test_a_bad_declaration_is_explained(declaration, error, message):
    with pytest.raises(error, match=message):
        hf_autotp.register_family(*declaration)


def test_every_style_of_transformers_is_understood():
    assert set(ALL_PARALLEL_STYLES) <= set(STYLES)


def test_a_further_embedding_is_split_by_its_style():
    model = make_model("gpt2")
    with registered("gpt2", {"wpe": "embedding_rowwise"}):
        assert model.transformer.wpe in build_plan(model, 2).vocabulary
    assert model.transformer.wpe not in build_plan(model, 2).vocabulary


def test_only_untested_architectures_are_compared_and_that_draws_no_random_numbers(tp2, tmp_path):
    def script(family):
        with patch.object(dry_run, "dry_run", wraps=dry_run.dry_run) as spy:
            make_trainer(Case(partial(make_model, family)), tmp_path, 2)
        return spy.call_count, torch.rand(()).item()

    (tested, _), (untested, _) = (tp2.run(script, family) for family in ("llama", "gpt2"))
    assert (tested[0], untested[0]) == (0, 1)
    assert tested[1] == untested[1]


def partitions(**kinds):
    specs = [{"patterns": [rf".*\.{name}\.weight$"], "partition_type": kind} for name, kind in kinds.items()]
    return {
        "deepspeed": {"tensor_parallel": {"partition_config": {"use_default_specs": "false", "layer_specs": specs}}}
    }


@pytest.mark.parametrize(
    ("engine", "share"),
    [
        ({"deepspeed": {"tensor_parallel": {"preset_model": "llama"}}}, 0.51),
        (partitions(gate_proj="column", up_proj="column", down_proj="row"), 0.66),
        (partitions(up_proj="column", gate_proj="skip"), 0.82),
    ],
    ids=["preset", "only the MLPs", "one layer"],
)
def test_deepspeeds_own_settings_choose_the_layers(tp2, engine, share, tmp_path):
    runs, reference = assert_equals_one_process(tp2, Case(engine=engine, micro_batch=4), tmp_path)
    assert runs[0].held / reference.held == pytest.approx(share, abs=0.02)


def test_a_wrong_partition_config_is_caught(tp2, tmp_path):
    case = Case(PHI3, engine=partitions(gate_up_proj="column", down_proj="row"))
    assert all("is off by" in message for message in tp2.errors(make_trainer, case, tmp_path, 2))


@pytest.mark.parametrize(
    ("model_type", "tp"), [("deepseek_v3", 8), ("falcon", 4), ("gemma3n_text", 2), ("gemma4_text", 2), ("whisper", 2)]
)
def test_a_full_size_config_shrinks(model_type, tp):
    model_class, config = ModelSource(model_type).load()
    before = config.to_dict()
    tiny_model = build_tiny_model(model_class, config, tp)

    assert tiny_model.num_parameters() < 20_000_000
    assert all(stack.blocks for stack in build_plan(tiny_model, tp).stacks)
    assert config.to_dict() == before


@pytest.mark.parametrize("model_type", [name for name, family in families.FAMILIES.items() if family.styles])
@pytest.mark.covering("codegen", "mobilebert", "trocr")
def test_each_built_in_declaration_passes_the_comparison(tp2, model_type, tmp_path):
    def script():
        tiny_model = build_tiny_model(*ModelSource(model_type).load(), 2)
        make_trainer(Case(lambda: tiny_model), tmp_path, 2)
        return len(shardings_of(tiny_model))

    assert min(tp2.run(script)) > 4


REMOTE_CODE = """
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, hidden):
        return self.down_proj(self.up_proj(hidden).{activation})


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = OwnMLP(config)
"""


def save_remote_code(folder, activation):
    folder.mkdir()
    (folder / "own.py").write_text(REMOTE_CODE.format(activation=activation))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps({**MODELS["llama"], "model_type": "own", "auto_map": classes}))


def test_remote_code_is_never_trained_on_a_guess(tp2, tmp_path):
    def model(name):
        with patch.object(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / f"{os.getpid()}")):
            model_class, config = ModelSource(str(tmp_path / name), trust_remote_code=True).load()
        torch.manual_seed(0)
        return model_class(config)

    save_remote_code(tmp_path / "usual", "relu()")
    save_remote_code(tmp_path / "mixing", "softmax(-1)")
    runs, reference = assert_equals_one_process(tp2, Case(partial(model, "usual"), micro_batch=4), tmp_path)
    assert runs[0].held < 0.55 * reference.held
    for message in tp2.errors(make_trainer, Case(partial(model, "mixing")), tmp_path, 2):
        assert "The split of OwnForCausalLM is not proven. In a shrunken copy, the gradient of" in message


def failing_check(*words):
    start_fork_server()  # or the command would start one that has not warmed up for our other ranks
    return commands.hf_autotp("check", *words, code=1)


@pytest.mark.full
def test_check_needs_only_a_config(tmp_path):
    transformers.Qwen2Config(hidden_size=3584, num_attention_heads=28, num_key_value_heads=4).save_pretrained(tmp_path)
    output = output_of(start(["hf-autotp", "check", tmp_path / "config.json", "--tp", 3], RANK=5, WORLD_SIZE=8))
    assert output.startswith("equal: at TP 3")
    assert "Warning" not in output


def test_check_names_a_weight_that_a_wrong_plan_spoils(tmp_path):
    (tmp_path / "plan.py").write_text(f"import hf_autotp\nhf_autotp.register_family('phi3', {WRONG_PLAN})")
    assert "different: the update of model.layers." in failing_check("phi3", "--plan", tmp_path / "plan.py")


def test_check_gives_the_reason_of_a_refusal(tmp_path):
    make_model("gpt2").config.save_pretrained(tmp_path)
    assert "refused: autotp_size=4 is more than the model's 3" in failing_check(tmp_path, "--tp", 4)


def test_the_flag_also_holds_for_a_teacher_and_for_a_model_that_is_set_later(tp2, tmp_path):
    def dry_runs(checks):
        with patch.object(dry_run, "dry_run", wraps=dry_run.dry_run) as spy:
            case = Case(partial(make_model, "olmo3"), engine={"autotp_check": checks}, micro_batch=8)
            trainer = make_trainer(case, tmp_path, 2)
            prepare_deepspeed(case.model(), trainer.accelerator)
            trainer.model = trainer.model_wrapped = case.model()
            trainer.train()
        return spy.call_count

    assert [tp2.run(dry_runs, checks) for checks in (True, False)] == [[3, 3], [0, 0]]


def test_transposed_layers_that_gather_their_weights_under_zero_3(tp2xdp2, tmp_path):
    case = Case(partial(make_model, "gpt2"), engine=zero3(), micro_batch=4)

    def script():
        with registered("gpt2", {"mlp.c_*": "colwise_gather_output"}, sequence_parallel=True):
            trainer = make_trainer(case, tmp_path / "ranks", 2)
            assert isinstance(trainer.model.transformer.h[0].mlp.c_fc, GatheringLinear)
            return finish(trainer, tmp_path / "ranks")

    assert_same_run(tp2xdp2.run(script), train(case, tmp_path / "one"), case.model())
