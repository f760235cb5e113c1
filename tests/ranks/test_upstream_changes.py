"""A release that changes the libraries below us gives the right result or a refusal, and never a wrong one."""

from contextlib import contextmanager
from functools import partial
from types import FunctionType
from unittest.mock import patch

import pytest
import transformers
from cases import Case, assert_same_run, make_model, make_trainer, train, zero
from models import FAMILIES, MORE_FAMILIES
from overlapping import overlapping
from transformers.models.llama import modeling_llama

from hf_autotp import RefusalError, _contract
from hf_autotp.run import job
from hf_autotp.verify import dry_run

CASE = Case(micro_batch=4)
STOCK_ROPE = modeling_llama.apply_rotary_pos_emb


@contextmanager
def release(version, owner=None, name=None, function=None):
    """Makes `function` look like transformers' own code, as a user's patch does not."""
    with patch("transformers.__version__", version):
        if owner is None:
            yield
            return
        as_theirs = FunctionType(function.__code__, vars(modeling_llama), name, function.__defaults__)
        with patch.object(owner, name, as_theirs):
            yield


def scaled_mlp(self, x):
    return self.down_proj(self.act_fn(1.7 * self.gate_proj(x)) * self.up_proj(x))


def clamped_mlp(self, x):
    """A tiny model's activations stay below the limit, so only a look at the module alone can tell."""
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


def normalised_mlp(self, x):
    """It mixes the features, so it cannot be sharded by them."""
    return self.down_proj((self.act_fn(self.gate_proj(x)) * self.up_proj(x)).softmax(-1))


def offset_norm(self, x):
    return (1 + self.weight) * x * (x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


def backward_rope(q, k, cos, sin, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return q * cos - q.roll(1, -1) * sin, k * cos - k.roll(1, -1) * sin


def with_large_gates():
    model = make_model()
    for layer in model.model.layers:
        layer.mlp.gate_proj.weight.data *= 20
    return model


CHANGES = {
    "a scaled MLP": (modeling_llama.LlamaMLP, "forward", scaled_mlp),
    "a clamped MLP": (modeling_llama.LlamaMLP, "forward", clamped_mlp),
    "an offset norm": (modeling_llama.LlamaRMSNorm, "forward", offset_norm),
    "another RoPE": (modeling_llama, "apply_rotary_pos_emb", backward_rope),
}
each_version = pytest.mark.parametrize("version", [transformers.__version__, "5.99.0"], ids=["same", "new"])


@each_version
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.covering
def test_a_changed_formula_is_followed_and_named(tp2, change, version, tmp_path):
    case = Case(with_large_gates, micro_batch=4)

    def script(folder, tp=None):
        with release(version, *CHANGES[change]):
            remarks = job.build_plan(case.model(), 2).remarks
            return train(case, folder, tp), remarks

    runs, remarks = zip(*tp2.run(script, tmp_path / "ranks", 2), strict=True)
    reference, _ = script(tmp_path / "one")
    assert_same_run(runs, reference, case.model())
    assert any("not fused" in remark for remark in remarks[0]) == (change != "an offset norm")  # which is Gemma's
    assert reference.series("loss") != pytest.approx(train(case, tmp_path / "unchanged").series("loss"), rel=1e-4)


@each_version
def test_an_mlp_that_can_no_longer_be_sharded_is_refused(tp2, version, tmp_path):
    def script():
        changed = release(version, modeling_llama.LlamaMLP, "forward", normalised_mlp)
        with changed, pytest.raises(RefusalError) as refusal:
            make_trainer(CASE, tmp_path, 2)
        return str(refusal.value)

    for message in tp2.run(script):
        assert "The split of LlamaForCausalLM is not proven" in message


def capped_forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
    logits = 0.5 * (self.lm_head(self.model(input_ids, attention_mask).last_hidden_state) / 0.5).tanh()
    loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
    return CausalLMOutputWithPast(loss=loss, logits=logits)  # noqa: F821 (a name of transformers' module)


@each_version
def test_a_new_step_between_the_head_and_the_loss_is_followed(tp2, version, tmp_path):
    def script(folder, tp=None):
        with release(version, modeling_llama.LlamaForCausalLM, "forward", capped_forward):
            return train(CASE, folder, tp)

    reference = script(tmp_path / "one")
    assert_same_run(tp2.run(script, tmp_path / "ranks", 2), reference, CASE.model())
    assert reference.series("loss") != pytest.approx(train(CASE, tmp_path / "unchanged").series("loss"), rel=1e-3)


DEALT = {"qwen3_moe": "Qwen3MoeExperts", "deepseek_v3": "DeepseekV3Experts"}


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
@pytest.mark.covering("llama", "gemma2", "granite", "gpt_oss", "t5")
def test_on_an_untested_release_each_built_in_family_has_a_dry_run_and_passes(tp2, family, tmp_path):
    def script():
        with release("5.99.0"), patch.object(dry_run, "dry_run", wraps=dry_run.dry_run) as spy:
            trainer = make_trainer(Case(partial(make_model, family)), tmp_path, 2)
        return spy.call_count, trainer._autotp.sharded.plan.remarks

    remarks = [f"dealt to the ranks: {DEALT[family]}"] if family in DEALT else []
    assert tp2.run(script) == [(1, remarks)] * 2


@pytest.mark.parametrize("speedup", _contract.Speedup, ids=lambda speedup: speedup.name)
@pytest.mark.covering("ONE_REDUCTION")
def test_a_run_goes_on_without_an_optional_name(tp2xdp2, speedup, tmp_path):
    case = Case(engine=zero(2))

    def script():
        _contract.is_available.cache_clear()
        with (
            patch.dict(_contract.OPTIONAL[speedup], {"deepspeed": {"gone": "made it faster"}}),
            patch.object(_contract.logger, "warning") as warning,
            overlapping(),  # or no collective would ask for a head start
        ):
            run = train(case, tmp_path / "ranks", 2)
        _contract.is_available.cache_clear()
        return run, [call.args[-1] for call in warning.call_args_list]

    runs, missed = zip(*tp2xdp2.run(script), strict=True)
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())
    assert missed[0] == [speedup]
