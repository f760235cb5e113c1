"""Long rows, which go in pieces so that no rank holds a whole [tokens, hidden]."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import trl_cases
import trl_data
import trl_jobs
from cases import Case, assert_same_run, lora_model, make_model, make_rows, make_trainer, rank, train, zero, zero3
from datasets import Dataset
from long_rows import CHECKPOINTED, KEPT, OFFLOADED, as_long_rows, train_in_pieces, whole_hidden_states
from mixtures import MIXTURES
from releases import enable_checkpointing, needs_our_trl
from torch.utils.flop_counter import FlopCounterMode

from hf_autotp.engine.sharded_model import loss_only
from hf_autotp.parallel.collectives import scatter_to_sequence_region
from hf_autotp.parallel.scattered import Scattered, is_scattered, whole

PLAIN = partial(make_model, "qwen2")  # whose MLP has no biases, and whose head is tied
ROWS = partial(make_rows, 16, lengths=(21, 13, 17))
EVALUATED = {"options": lambda model: {"eval_dataset": ROWS(seed=2)[:4]}, "arguments": {"eval_strategy": "epoch"}}
REENTRANT = {"activation_checkpointing_kwargs": {"use_reentrant": True}}
CASES = {
    "plain": Case(PLAIN, **EVALUATED),
    "biases": Case(),
    "uneven heads": Case(partial(make_model, "smol")),
    "norms after the blocks": Case(partial(make_model, "gemma3")),
    "scaled embedding and logits": Case(partial(make_model, "granite")),
    "fused projections": Case(partial(make_model, "phi3")),
    "parallel blocks": Case(partial(make_model, "gpt_neox")),
    "learnt positions": Case(partial(make_model, "gpt2", n_head=6)),
    "mixer": Case(partial(make_model, "qwen3.5")),
    "latent attention, shared experts": Case(MIXTURES["deepseek_v3"]),
    "experts": Case(MIXTURES["qwen3_moe"], engine=OFFLOADED | KEPT),
    "encoder-decoder": Case(partial(make_model, "flan-t5")),
    "LoRA": Case(partial(lora_model, "qwen2")),
    "compiled": Case(PLAIN, engine={"torch_compile": True, "torch_compile_backend": "aot_eager"} | OFFLOADED | KEPT),
    "ZeRO-2": Case(PLAIN, engine=zero(2, overlap_comm=True)),
    "ZeRO-3": Case(PLAIN, engine=zero3()),
    "reentrant": Case(PLAIN, engine=REENTRANT | OFFLOADED),
    "offloaded, attention kept": Case(PLAIN, engine=OFFLOADED | KEPT),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.covering
def test_pieces_equal_one_process(ranks, name, tmp_path):
    case = replace(CASES[name], data=ROWS, engine=CHECKPOINTED | CASES[name].engine, micro_batch=2)
    runs = ranks.run(train_in_pieces, case, tmp_path / "ranks", ranks.tp)
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())


def _ready(make, folder):
    model = make_trainer(Case(make), folder, 4).model.train()
    enable_checkpointing(model, {"use_reentrant": False})
    return model


IDS = torch.arange(128).view(2, 64) % 67


def _whole_tensors(case, folder):
    """Returns the shapes of those that have as many features as the hidden states, for each of a step's 128 tokens."""
    rows = partial(make_rows, 2, lengths=(64,))
    steps = {"gradient_accumulation_steps": 1, **CHECKPOINTED, **case.engine}
    trainer = make_trainer(replace(case, data=rows, engine=steps, micro_batch=2), folder, 4)
    return whole_hidden_states(trainer, 128)


def _in_pieces(function, *args):
    with as_long_rows():
        return function(*args)


NEVER_WHOLE = "plain,biases,norms after the blocks,scaled embedding and logits,fused projections,parallel blocks,LoRA"


@pytest.mark.parametrize("name", [*NEVER_WHOLE.split(","), "offloaded, attention kept"])
def test_no_rank_holds_all_the_hidden_states(tp4, name, tmp_path):
    case = replace(CASES[name], arguments={})
    assert all(tp4.run(_whole_tensors, case, tmp_path))
    assert tp4.run(_in_pieces, _whole_tensors, case, tmp_path) == [set()] * 4


def _matmul_work(folder):
    model = _ready(PLAIN, folder)
    with FlopCounterMode(display=False) as counter:
        model.model(input_ids=IDS).last_hidden_state.sum().backward()
    return counter.get_total_flops()


def test_pieces_replay_no_further_matmul(tp4, tmp_path):
    for pieces, at_once in zip(
        tp4.run(_in_pieces, _matmul_work, tmp_path), tp4.run(_matmul_work, tmp_path), strict=True
    ):
        assert 0 < pieces <= at_once


def _hidden_states(folder, tp):
    model = make_trainer(Case(PLAIN), folder, tp).model.eval()
    with as_long_rows(), torch.no_grad(), loss_only(model):
        states = model(input_ids=IDS, labels=IDS, output_hidden_states=True).hidden_states
    assert {type(each) for each in states} == {torch.Tensor}
    return states


def test_hidden_states_that_are_asked_for_are_whole(tp4, tmp_path):
    for states in tp4.run(_hidden_states, tmp_path, 4):
        torch.testing.assert_close(states, _hidden_states(tmp_path, None))


def _generate(folder, tp):
    model = make_trainer(Case(PLAIN), folder, tp).model.eval()
    with as_long_rows(), torch.inference_mode():
        return model.generate(IDS, max_new_tokens=4, do_sample=False, use_cache=True).tolist()


def test_a_long_prompt_gives_the_tokens_of_one_process(tp4, tmp_path):
    assert tp4.run(_generate, tmp_path, 4) == [_generate(tmp_path, None)] * 4


def _read_on_first_rank(folder):
    model, seen = _ready(PLAIN, folder), []
    if rank() == 0:
        for module in (model.model.embed_tokens, model.model.norm, model.model.layers[0].self_attn.q_proj):
            module.register_forward_hook(lambda module, args, output: seen.append(args[0].sum() + output.sum()))
    with loss_only(model), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = model(input_ids=IDS, labels=IDS).loss
    is_warned = any("Qwen2Model.embed_tokens has a hook" in str(each.message) for each in caught)
    return is_warned, (loss.item(), torch.stack(seen).detach() if seen else None)


def test_a_hook_on_one_rank_reads_what_it_does_on_short_rows(tp4, tmp_path):
    warned, results = zip(*tp4.run(_in_pieces, _read_on_first_rank, tmp_path), strict=True)
    torch.testing.assert_close(results, tuple(result for _, result in tp4.run(_read_on_first_rank, tmp_path)))
    assert warned == (True, False, False, False)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor + tensor

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def _changed_through_a_view(tensor):
    tensor[:, 1:].mul_(3)
    return tensor


def _copied_and_then_changed(tensor):
    scaled, picked = 2 * tensor, tensor[MASK]
    tensor.add_(1)
    return scaled[MASK] * picked


MASK = torch.tensor([[True, False, True, True, False]] * 3)
STAY_SCATTERED = [
    lambda tensor: tensor[:, :-1].reshape(-1, 6),
    lambda tensor: tensor.to("cpu")[MASK] / 4,
    lambda tensor: (0.5 * tensor)[..., 1:, :].contiguous().flatten(0, 1),
]
ARE_GATHERED = [
    lambda tensor: tensor[..., :2],
    lambda tensor: tensor[torch.tensor([0, 0])],
    lambda tensor: tensor.view(-1),
    lambda tensor: torch.cat([tensor, tensor.double().float()]),
    lambda tensor: _Doubled.apply(tensor[:, 2:]),
    _changed_through_a_view,
    _copied_and_then_changed,
]


def _check_operations(group):
    for operation in (*STAY_SCATTERED, *ARE_GATHERED):
        full = torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(0)).requires_grad_()
        result = operation(Scattered.of(scatter_to_sequence_region(full, group), full.shape, group))
        expected = operation(full.clone())
        assert (is_scattered(result), result.shape) == (operation in STAY_SCATTERED, expected.shape)
        torch.testing.assert_close(whole(result), expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), full) for each in (result, expected)))


def test_a_scattered_tensor_acts_as_the_whole_one(on_ranks):
    on_ranks(_check_operations)


def _gather_alone(group):
    tensor = Scattered.of(torch.ones(1, 2, 3), (1, 8, 3), group)
    with pytest.raises(RuntimeError, match="rank 0 is about to gather the hidden states"):
        tensor.sum() if group.rank == 0 else group.barrier("go on")


def test_gathering_on_one_rank_raises_on_all(on_ranks):
    on_ranks(_gather_alone)


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO", "Distillation"])
@pytest.mark.covering("SFT")
@needs_our_trl
def test_trls_trainers_equal_trl(tp2, method, tmp_path):
    job, model = replace(trl_jobs.JOBS[method], engine=OFFLOADED | KEPT), trl_data.store(tmp_path / "model")
    runs = tp2.run(_in_pieces, trl_cases.train, job, model, tmp_path / "ranks", 2)
    reference = trl_cases.train(job, model, tmp_path / "one")
    trl_cases.assert_same_logs(runs, reference, job.figures)
    trl_cases.assert_same_training(job, runs, reference, trl_cases.make_trainer(job, model, tmp_path / "start").model)


def _whole_tensors_in_sft(options, model, folder):
    def rows(*_, **__):
        return Dataset.from_list(make_rows(8, lengths=(64,)))

    job = replace(trl_jobs.JOBS["SFT"], data=rows, engine=CHECKPOINTED, micro_batch=2, options=options)
    return whole_hidden_states(trl_cases.make_trainer(job, model, folder, 4), 126)


@pytest.mark.parametrize("has_lora", [False, True])
@needs_our_trl
def test_no_rank_holds_them_in_sft_either(tp4, has_lora, tmp_path):
    arguments = trl_jobs.lora() if has_lora else dict, trl_data.store(tmp_path / "model", "qwen2"), tmp_path
    assert all(tp4.run(_whole_tensors_in_sft, *arguments))
    assert tp4.run(_in_pieces, _whole_tensors_in_sft, *arguments) == [set()] * 4
