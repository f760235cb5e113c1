"""Long rows in pieces, and offloaded activations, on CUDA and NCCL."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from cases import Case, assert_same_run, lora_model, make_model, train, with_lora
from gpus import BF16, assert_same_curve, needs_gpu, real_text
from interrupted import assert_identical
from long_rows import CHECKPOINTED, KEPT, OFFLOADED, train_in_pieces
from overlapping import DELAY

from hf_autotp.kernels.choice import kernels_for
from hf_autotp.kernels.variants import Activation, Rope
from hf_autotp.parallel.offload import Offloaded, _copying_stream

pytestmark = needs_gpu


def small(**changes):
    sizes = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 512, "vocab_size": 256}
    return make_model("qwen2", **sizes, **changes, initializer_range=0.02).bfloat16().float()


def test_bf16_in_pieces_and_offloaded_follows_one_process(two, one, tmp_path):
    held_out = {"options": lambda model: {"eval_dataset": real_text(count=404)[400:]}}
    case = Case(small, real_text, BF16, OFFLOADED | KEPT, micro_batch=8, **held_out)
    runs = two.run(train_in_pieces, case, tmp_path / "ranks", 2, 1536, 256)
    assert_same_curve("long rows", runs[0], one.run(train, case, tmp_path / "one")[0])


def _with_late_copies(case, folder):
    """A buffer that is read or reused before its copy has ended then holds something else."""
    copy = Offloaded._copy

    def late(self, targets, sources):
        with torch.cuda.stream(_copying_stream(self._device)):
            torch.cuda._sleep(DELAY)
        copy(self, targets, sources)

    with patch.object(Offloaded, "_copy", late):
        return train(case, folder, 1)


def test_late_copies_and_dropout_change_no_bit(one, tmp_path):
    """Rows of 64 tokens are one block of attention's kernel, whose sums then come in a fixed order."""
    model = partial(lora_model_of, attention_dropout=0.2)
    case = Case(model, partial(real_text, 64, 24), {"bf16": True}, CHECKPOINTED, micro_batch=8)
    (plain,) = one.run(train, case, tmp_path / "plain", 1)
    assert_identical(one.run(_with_late_copies, replace(case, engine=OFFLOADED | KEPT), tmp_path / "late")[0], plain)


def lora_model_of(**changes):
    return with_lora(small(**changes), lora_dropout=0.2)


@pytest.mark.parametrize("model", [make_model, lora_model])
def test_fp32_in_pieces_equals_one_process(two, one, model, tmp_path):
    case = Case(partial(model, "qwen2"), engine=OFFLOADED | KEPT, micro_batch=4)
    runs = two.run(train_in_pieces, case, tmp_path / "ranks", 2)
    assert_same_run(runs, one.run(train, case, tmp_path / "one")[0], case.model())


def _kernels_on_last_tokens(tokens, last=8):
    torch.manual_seed(0)
    kernels, hidden = (
        kernels_for(torch.device("cuda", 0)),
        torch.ones(tokens, 4096, device="cuda", dtype=torch.bfloat16),
    )
    hidden[-last:], weight = torch.randn(last, 4096, device="cuda"), torch.randn(4096, device="cuda").bfloat16()
    tables = torch.zeros(2, 1, tokens, 128, device="cuda", dtype=torch.bfloat16)
    tables[:, :, -last:] = torch.randn(2, 1, last, 128, device="cuda")
    heads, inverse_rms = hidden[:, None], torch.ones(tokens, 1, 1, device="cuda")
    calls = [
        lambda: kernels.glu(*hidden.chunk(2, 1), Activation.SILU),
        lambda: kernels.glu_backward(hidden[:, :2048], *hidden.chunk(2, 1), Activation.SILU)[0],
        lambda: kernels.norm(heads, weight, 1, 1e-5)[0],
        lambda: kernels.norm_backward(heads, heads, weight, 1, inverse_rms)[0],
        lambda: kernels.to_fp8(hidden)[:, :4096],
        lambda: _released(hidden).take(),
        lambda: kernels.rotate(hidden[None], 32, Rope(*tables, 128), False)[0],
    ]
    return [call()[-last:].float().cpu() for call in calls]


def _released(tensor):
    offloaded = Offloaded(tensor)
    offloaded.release()
    return offloaded


def test_kernels_reach_past_two_to_the_31_values(one):
    (far,), (near,) = one.run(_kernels_on_last_tokens, 2**19 + 8), one.run(_kernels_on_last_tokens, 8)
    torch.testing.assert_close(far, near, rtol=0, atol=0)
