"""Real NCCL ranks, against one process on the same GPU."""

import json
from dataclasses import replace
from functools import partial

import kernel_checks
import pytest
import torch
from cases import (
    OFFLOAD_BOTH,
    Case,
    assert_same_run,
    finish,
    lora_model,
    make_model,
    make_rows,
    make_trainer,
    on,
    rank,
    train,
    zero,
    zero3,
)
from gpus import BF16, assert_same_curve, needs_gpu, real_text
from interrupted import DROPPING_JOB, JOB, assert_identical, resume
from models import FAMILIES
from overlapping import overlapping
from pictures import with_pictures
from scripts import (
    LORA_AT_DP_3,
    STAGES,
    assert_copies_are_equal,
    clamp_weights,
    copies_after_training,
    two_heads_case,
    with_callback,
)

from hf_autotp import full_gradients, full_weights, load_model
from hf_autotp.kernels import plain
from hf_autotp.kernels.choice import kernels_for

pytestmark = needs_gpu


def smol_sized():
    """SmolLM2-135M's size, vocabulary and heads, in fewer and wider layers: a collective takes long on a shared GPU."""
    sizes = {"hidden_size": 1152, "head_dim": 128, "intermediate_size": 3072, "num_hidden_layers": 6}
    # Rounded, as a released checkpoint is. The engine rounds its start to bf16 and the plain Trainer does not.
    return make_model("smol", **sizes, vocab_size=49152, initializer_range=0.02).bfloat16().float()


VARIANTS = {
    "zero1": {},
    "zero2_checkpointed": {**zero(2), "activation_checkpointing": True},
    "zero3": zero(3),
    "liger": {"use_liger_kernel": True},  # last, because Liger patches transformers for the whole process
}


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_equals_one_process(two, one, family, tmp_path):
    case = Case(partial(make_model, family), micro_batch=4)
    runs = two.run(train, case, tmp_path / "ranks", 2)
    assert_same_run(runs, one.run(train, case, tmp_path / "one")[0], case.model())


@pytest.mark.parametrize("model", [make_model, lora_model])
@pytest.mark.parametrize("settings", [{}, OFFLOAD_BOTH], ids=["on the GPU", "offloaded"])
def test_zero_3_equals_one_process(two, replicas, one, model, settings, tmp_path):
    case = Case(model, engine={**zero3(**settings), "activation_checkpointing": True}, micro_batch=2)
    (reference,) = one.run(train, case, tmp_path / "one")
    for ranks in (two, replicas):
        assert_same_run(ranks.run(train, case, tmp_path / str(ranks.tp), ranks.tp), reference, model())


@pytest.mark.parametrize("engine", [zero(1), zero3()], ids=["1", "3"])
def test_resuming_is_exact_and_moves_to_another_layout(two, replicas, engine, tmp_path):
    job = replace(
        DROPPING_JOB, model=partial(make_model, attention_dropout=0.2, attn_implementation="eager"), engine=engine
    )
    unbroken = two.run(train, job, tmp_path / "unbroken", 2)[0]
    assert_identical(two.run(resume, job, tmp_path / "same", 2, tmp_path / "unbroken/checkpoint-2")[0], unbroken)

    unbroken = two.run(train, replace(JOB, engine=engine), tmp_path / "plain", 2)[0]
    offloaded = replace(JOB, engine=zero3(**OFFLOAD_BOTH))
    moved = replicas.run(resume, offloaded, tmp_path / "moved", 1, tmp_path / "plain/checkpoint-2")
    assert_same_run(moved, unbroken, JOB.model())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_copies_are_bit_equal_on_three_replicas(six, stage, tmp_path):
    """Nine heads make the TP ranks' buffers differ, so NCCL adds up a copy's three terms in another order on each."""
    case = replace(LORA_AT_DP_3, engine=zero(stage))
    assert_copies_are_equal(six.run(copies_after_training, case, tmp_path, 2), 2)


@pytest.mark.parametrize("stage", ["1", "2", "2, overlapped", "2, offloaded"])
def test_replicas_that_use_different_weights_equal_one_process(replicas, one, stage, tmp_path):
    case = two_heads_case(lambda row: [row // 2 % 2, 0, 1][row // 8], rows=24, engine=STAGES[stage])
    case = with_callback(case, on_step_end=clamp_weights)
    runs = replicas.run(train, case, tmp_path / "ranks", 1)
    assert_same_run(runs, one.run(train, case, tmp_path / "one")[0], case.model())


def rescale(step, model):
    with full_weights(model, "lm_head.weight") as weights, full_gradients(model) as gradients:
        weights["lm_head.weight"][::2] *= 0.5
        for gradient in gradients.values():
            gradient /= gradient.norm() + 0.1


@pytest.mark.parametrize("engine", [zero(1), zero3(**OFFLOAD_BOTH)], ids=["1", "3, offloaded"])
def test_full_weights_and_gradients_equal_one_process(two, one, engine, tmp_path):
    case = with_callback(Case(engine=engine, micro_batch=4), on_pre_optimizer_step=rescale)
    runs = two.run(train, case, tmp_path / "ranks", 2)
    assert_same_run(runs, one.run(train, case, tmp_path / "one")[0], case.model())


def test_a_model_from_files_equals_one_process(two, replicas, one, tmp_path):
    make_model().bfloat16().save_pretrained(tmp_path / "model")
    # transformers would fetch GPU kernels from the Hub.
    case = Case(partial(load_model, tmp_path / "model", dtype=torch.float32, use_kernels=False), micro_batch=4)
    (reference,) = one.run(train, case, tmp_path / "one")
    assert_same_run(two.run(train, case, tmp_path / "split", 2), reference, case.model())
    assert_same_run(replicas.run(train, replace(case, engine=zero3()), tmp_path / "dp", 1), reference, case.model())


def sample(folder, tp=None):
    model = make_trainer(Case(), folder, tp).model
    cache = {} if tp is None else {"use_cache": True, "cache_implementation": "static"}
    torch.manual_seed(5 + rank())
    return model.generate(torch.tensor([[5, 6, 7]], device="cuda"), do_sample=True, max_new_tokens=12, **cache).tolist()


def test_sampling_gives_the_tokens_of_one_process(two, one, tmp_path):
    assert two.run(sample, tmp_path, 2) == one.run(sample, tmp_path) * 2


def test_dropout_is_replayed_under_gradient_checkpointing(two, tmp_path):
    model = partial(make_model, attention_dropout=0.3, attn_implementation="eager")
    plain, replayed = (
        two.run(train, Case(model, arguments={"activation_checkpointing": on}, micro_batch=4), tmp_path / str(on), 2)
        for on in (False, True)
    )
    assert_same_run(replayed, plain[0], model())


def test_fp16_and_offload_follow_one_process(two, one, tmp_path):
    config = {"fp16": {"initial_scale_power": 10}, **zero(2, offload_optimizer={"device": "cpu"})["deepspeed"]}
    (run, _) = two.run(train, Case(engine={"fp16": True, "deepspeed": config}, micro_batch=4), tmp_path / "ranks", 2)
    (reference,) = one.run(train, Case(), tmp_path / "one")
    for key in ("loss", "grad_norm"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-2)


def check_kernels(dtype):
    kernels = kernels_for(torch.device("cuda", 0))
    assert kernels is not plain
    kernel_checks.assert_equal_plain(kernels, dtype, "cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_fused_kernels_equal_their_plain_forms(one, dtype):
    one.run(check_kernels, dtype)


def calm_gemma4():
    """Gemma 4 does not scale its scores. With norm weights near 1, bf16 moves even one process's gradient by 15%."""
    model = make_model("gemma4", initializer_range=0.02)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data /= 4
    return model


KERNEL_VARIANTS = {
    "1 + weight, norms by head, and GELU's tanh form": partial(make_model, "gemma3"),
    "exact GELU": partial(make_model, "qwen2", hidden_act="gelu"),
    "a norm across heads": partial(make_model, "olmo3"),
    "interleaved partial RoPE, and packed gate and up": partial(make_model, "glm4"),
    "RoPE for one tensor, and per-layer inputs": calm_gemma4,
    "the delta rule, a gated norm and partial RoPE": partial(make_model, "qwen3.5"),
    "Mamba2 with a norm across ranks": partial(make_model, "granite4"),
    "multi-axis RoPE, with pictures": partial(make_model, "qwen3_vl"),
}


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
def test_each_kernel_variant_equals_one_process_in_fp32_and_follows_it_in_bf16(two, one, variant, tmp_path):
    def model():
        return KERNEL_VARIANTS[variant]().bfloat16().float()

    def train_tuned(case, folder):
        trainer = make_trainer(case, folder, 2)
        plan = trainer._autotp.sharded.plan
        assert plan.capabilities.sequence_parallel
        assert plan.capabilities.chunked_loss
        assert "gated MLPs" in plan.fused_ops
        with overlapping():
            return finish(trainer, folder)

    options = {"data_collator": partial(with_pictures, "qwen3_vl")} if "pictures" in variant else {}
    case = Case(
        model, partial(make_rows, 16, (70, 31)), {"learning_rate": 0.05}, micro_batch=8, options=lambda model: options
    )
    (reference,) = one.run(train, case, tmp_path / "one")
    assert_same_run(two.run(train_tuned, case, tmp_path / "fp32"), reference, model())
    run, _ = two.run(train_tuned, replace(case, engine={"bf16": True}), tmp_path / "bf16")
    for key in ("loss", "grad_norm"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=4 * torch.finfo(torch.bfloat16).eps), key


def compilations_by_step(folder):
    import triton  # only a GPU's torch brings it

    compiled, counts = [], []
    rows = [row for length in range(20, 68) for row in real_text(length, 1)]
    model = partial(make_model, "qwen2", head_dim=16, vocab_size=258)  # a width that no other test has compiled for
    trainer = make_trainer(Case(model, lambda: rows), folder, 2)
    trainer.add_callback(on("on_step_end", lambda: counts.append(len(compiled))))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        trainer.train()
    return counts


def test_new_lengths_compile_nothing(two, tmp_path):
    for counts in two.run(compilations_by_step, tmp_path):
        assert 0 < counts[0] == counts[-1]


def collectives_beside_matmuls(folder):
    """In the second step's trace: the collectives on another stream than the matmuls, and those that ran during one."""
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    trainer = make_trainer(Case(smol_sized, real_text, {"bf16": True, "max_steps": 2}, micro_batch=8), folder, 2)
    trainer.add_callback(on("on_step_begin", profile.start, 1))
    trainer.add_callback(on("on_step_end", profile.stop, 2))
    trainer.train()
    profile.export_chrome_trace(str(file := folder / f"trace-{rank()}.json"))
    kernels = [event for event in json.loads(file.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    matmuls = [kernel for kernel in kernels if any(word in kernel["name"] for word in ("gemm", "nvjet", "cutlass"))]
    aside = [kernel for kernel in kernels if "nccl" in kernel["name"] and kernel["tid"] != matmuls[0]["tid"]]
    during = sum(any(0 < m["ts"] + m["dur"] - c["ts"] < m["dur"] + c["dur"] for m in matmuls) for c in aside)
    return len(aside), during


def test_collectives_run_beside_matmuls_in_backward(two, tmp_path):
    for aside, during in two.run(collectives_beside_matmuls, tmp_path):
        print(f"{during} of the {aside} collectives on their own stream ran during a matmul")
        assert aside == 2 * 6  # each block's scatter; these short rows need no second gather
        assert during > aside / 2


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_follows_the_loss_curve_of_one_process(two, one, variant, tmp_path):
    if variant == "liger":
        pytest.importorskip("liger_kernel")
    held_out = {"eval_dataset": real_text(count=404)[400:]}
    case = Case(smol_sized, real_text, BF16, VARIANTS[variant], micro_batch=8, options=lambda model: held_out)
    runs = two.run(train, case, tmp_path / "ranks", 2)[0], one.run(train, case, tmp_path / "one")[0]
    assert_same_curve(variant, *runs)
