"""4-bit bases, FP8 and 8-bit Adam on real NCCL ranks, with the GPU's own kernels."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import four_bit
import kernel_checks
import pytest
import torch
import transformers
from cases import Case, assert_same_run, finish, make_model, make_rows, make_trainer, train, with_lora
from emulated_fp8 import at_any_width
from gpus import BF16, assert_same_curve, needs_gpu, real_text
from overlapping import overlapping
from scripts import ADAMW, assert_refused
from trl_data import store

from hf_autotp import load_model
from hf_autotp.engine import sliced_zero
from hf_autotp.kernels import plain
from hf_autotp.kernels.choice import kernels_for

pytestmark = needs_gpu

FP8 = {"autotp_fp8": True}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_casts_equal_their_plain_forms(one, dtype):
    def check():
        kernels = kernels_for(torch.device("cuda"))
        assert kernels is not plain
        kernel_checks.assert_casts_equal_plain(kernels, dtype, "cuda")

    one.run(check)


def lone_block(silenced):
    sizes = {"hidden_size": 128, "head_dim": 16, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = make_model("qwen2", **sizes, intermediate_size=352, num_hidden_layers=1).bfloat16()
    for weight in model.model.layers[0].get_submodule(silenced).requires_grad_(False).parameters():
        weight.data.zero_()
    return model


def use_input_as_gradient(layer, args, output):
    output.register_hook(lambda gradient: args[0].detach())


@pytest.mark.parametrize("silenced", ["self_attn", "mlp"])
def test_a_layer_in_fp8_is_the_same_on_each_layout(one, two, four, silenced, tmp_path):
    """Each layout casts the same inputs and gradients here. Behind a sum in bf16, some would tip to FP8's next."""
    large_step = {"bf16": True, "learning_rate": 1e4, "max_grad_norm": 0}  # after which weights show their gradients
    case = Case(partial(lone_block, silenced), partial(make_rows, 8, (32,)), large_step, micro_batch=8)

    def weights(tp, engine=FP8):
        with at_any_width(), overlapping():
            trainer = make_trainer(replace(case, engine=engine), tmp_path / str(tp), tp)
            trainer.model.model.layers[0].register_forward_hook(use_input_as_gradient)
            return finish(trainer, tmp_path / str(tp)).weights

    def largest_gap(run):
        return max((run[name] - weight).norm() / weight.norm() for name, weight in whole.items() if weight.any()).item()

    (whole,), (in_bf16,) = one.run(weights, 1), one.run(weights, 1, {})
    own_error, *gaps = map(largest_gap, (in_bf16, two.run(weights, 2)[0], four.run(weights, 4)[0]))
    print(f"without {silenced}: FP8 is {own_error:.2%} from bf16; TP 2 and TP 4 are", *map("{:.2%}".format, gaps))
    assert max(gaps) < 2 * torch.finfo(torch.bfloat16).eps < own_error


@pytest.mark.parametrize("arguments", [{}, {"fp16": True}])
def test_fp8_is_refused_for_a_run_that_is_not_in_bf16(two, arguments, tmp_path):
    assert_refused(two, "autotp_fp8 needs a run in bf16", train, Case(arguments=arguments, engine=FP8), tmp_path, 2)


def wide_qwen():
    sizes = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 16, "intermediate_size": 5632}
    model = make_model("qwen2", **sizes, num_hidden_layers=3, vocab_size=256, initializer_range=0.02)
    return model.bfloat16().float()


def test_held_out_loss_in_fp8_ends_near_that_in_bf16(one, two, tmp_path):
    rows = real_text(count=1700)
    held_out = {"eval_dataset": rows[::17]}
    training = [row for index, row in enumerate(rows) if index % 17]
    arguments = BF16 | {"warmup_steps": 20, "per_device_eval_batch_size": 10}
    case = Case(wide_qwen, lambda: training, arguments, micro_batch=8, options=lambda model: held_out)
    (reference,) = one.run(train, case, tmp_path / "bf16", 1)
    (expected,) = reference.series("eval_loss")
    assert len(reference.series("loss")) == 200
    assert expected < 0.5 * reference.series("loss")[0]
    for ranks in one, two:
        (loss,) = ranks.run(train, replace(case, engine=FP8), tmp_path / "fp8", ranks.tp)[0].series("eval_loss")
        print(f"held-out loss at TP {ranks.tp}: {loss:.4f} in FP8, {expected:.4f} in bf16, {loss / expected - 1:+.2%}")
        assert expected != loss == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_qlora_in_fp32_equals_one_process(one, two, family, tmp_path):
    folder = store(tmp_path / "model", family, **four_bit.WIDE)

    def model(prepare=lambda model: model, **options):
        return with_lora(prepare(four_bit.load(folder, use_kernels=False, **options)), target_modules=["q_proj"])

    runs = two.run(train, Case(partial(model, loader=load_model), micro_batch=4), tmp_path / "ranks", 2)
    (reference,) = one.run(train, Case(partial(model, four_bit.with_the_rest_rounded)), tmp_path / "one")
    assert_same_run(runs, reference, model())


@pytest.mark.parametrize("layout", ["two", "four", "two_by_two"])
def test_qlora_in_bf16_follows_one_process(request, one, layout, tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 704, "num_key_value_heads": 4}
    folder = store(tmp_path / "model", "qwen2", **sizes, vocab_size=256, initializer_range=0.05)

    def model():
        options = {"quantization_config": four_bit.config(bnb_4bit_compute_dtype="bfloat16"), "use_kernels": False}
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)
        adapted = with_lora(base, r=16, lora_alpha=64, init_lora_weights=True)
        for weight in filter(lambda each: each.requires_grad, adapted.parameters()):
            weight.data = weight.data.bfloat16().float()
        return adapted

    ranks, held_out = request.getfixturevalue(layout), {"eval_dataset": real_text(count=404)[400:]}
    arguments = BF16 | {"learning_rate": 5e-4}
    case = Case(model, real_text, arguments, micro_batch=8 // ranks.dp, options=lambda model: held_out)
    run, (reference,) = ranks.run(train, case, tmp_path / "ranks", ranks.tp)[0], one.run(train, case, tmp_path / "one")
    assert_same_curve(f"QLoRA on {layout}", run, reference)


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"])
def test_bitsandbytes_adam_in_slices_equals_deepspeeds(two, optimizer, tmp_path):
    """A state is paged from 100,000 values on."""
    model = partial(make_model, hidden_size=128, intermediate_size=512)
    case = Case(model, arguments=ADAMW | {"optim": optimizer}, micro_batch=8)

    def script(name, change):
        with change():
            return finish(make_trainer(case, tmp_path / name, 2), tmp_path / name)

    runs = two.run(script, "lean", partial(patch.object, sliced_zero, "SLICE_ELEMENTS", 2**15))
    assert_same_run(runs, two.run(script, "stock", partial(patch.object, sliced_zero.SlicedZero, "adopt"))[0], model())
