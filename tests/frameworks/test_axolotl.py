"""`axolotl train` with the plug-in, against the same command in one process."""

import pytest
from background_saves import ASYNC
from commands import torchrun
from frameworks import KEEPS_GLOBAL_BATCH, NOT_REENTRANT, SGD, Framework
from long_rows import KEPT, OFFLOADED

from hf_autotp.integrations.axolotl.features import AXOLOTL

FULL = {"adapter": None}
ZERO2 = {"zero_optimization": {"stage": 2}}
TOKENS = ["tokens/trainable"]
PACKING = {"sample_packing": True, "sequence_len": 64, "num_epochs": 2}
TEXTS = [{"path": "json", "data_files": "out/chat/texts.jsonl", "type": "pretrain"}]
STREAM = {"datasets": None, "pretraining_dataset": TEXTS, "val_set_size": None, "eval_steps": None, "max_steps": 3}


class Axolotl(Framework):
    name, tp_size, micro_batch = "axolotl", "tensor_parallel_size", "micro_batch_size"
    alone = {"plugins": None, "lora_mlp_kernel": False}  # which needs a GPU, and keeps the other kernels off
    tiny = SGD | {
        "base_model": "tiny",
        "optimizer": "sgd",
        "bf16": False,
        "eval_steps": 2,
        "eval_batch_size": 2,
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "save_total_limit": 9,
    }

    def command(self, file, ranks):
        if ranks is None:
            return ["axolotl", "train", file, "--launcher", "python"]
        return ["axolotl", "train", file, "--launcher", "torchrun", "--", *torchrun(ranks)[1:]]


@pytest.fixture
def axolotl(tmp_path):
    return Axolotl(tmp_path)


def test_full_fine_tuning_reads_only_shards(axolotl):
    """On several ranks, axolotl asks for a `device_map` by itself."""
    run, reference = axolotl.assert_equals_one_process(FULL | {"num_epochs": 2, "val_set_size": 9}, tp=2, also=TOKENS)
    assert run.state["epoch"] == 2
    axolotl.assert_reads_only_shards(run, reference, tp=2)


def test_lora_resumes_on_another_layout_and_merges(axolotl):
    settings = {"optimizer": "adamw_torch", "adam_epsilon": 1e-4, "learning_rate": 1e-2, "deepspeed": ZERO2}
    run = axolotl.assert_resumes_on_another_layout(settings, also=TOKENS)
    assert "switched off lora_mlp_kernel, lora_qkv_kernel" in run.output
    axolotl.call("merge", ["axolotl", "merge-lora", "ranks.yaml"])
    axolotl.assert_merged(run.folder / "merged")


def test_packing_has_the_steps_of_one_process_on_four_ranks(axolotl):
    axolotl.in_one_piece = False  # the packs depend on the micro-batch
    settings = FULL | PACKING | {"eval_sample_packing": False, "micro_batch_size": 1}
    axolotl.assert_resumes_on_another_layout(settings, also=TOKENS)


def test_qlora_with_packed_evaluation(axolotl):
    """Unless the batch size divides the rows that are held out, one process gives its last packs too little weight."""
    settings = PACKING | {"adapter": "qlora", "load_in_4bit": True, "micro_batch_size": 8, "val_set_size": 16}
    axolotl.assert_equals_one_process(settings | {"num_epochs": 4, "eval_batch_size": 8}, tp=2, also=TOKENS)


def test_streamed_pretraining_under_zero3(axolotl):
    settings = FULL | STREAM | {"sequence_len": 32, "deepspeed": {"zero_optimization": {"stage": 3}}}
    axolotl.assert_equals_one_process(settings, tp=2, dp=2, also=TOKENS)


def test_streamed_pretraining_with_packing(axolotl):
    axolotl.in_one_piece = False
    settings = FULL | STREAM | {"sample_packing": True, "sequence_len": 32, "micro_batch_size": 1}
    axolotl.assert_equals_one_process(settings, tp=2, also=TOKENS)


def test_it_keeps_the_global_batch(axolotl):
    axolotl.keeps_global_batch = True
    axolotl.assert_equals_one_process(FULL | KEEPS_GLOBAL_BATCH, tp=2)


def test_saves_in_the_background(axolotl):
    axolotl.assert_saves_in_the_background(FULL | ASYNC)


def test_offloaded_activations_and_kept_attention(axolotl):
    axolotl.assert_offloads_and_keeps_attention(OFFLOADED | KEPT | NOT_REENTRANT)


def test_what_is_not_shown_equal_is_refused_at_once(axolotl):
    liger = "axolotl.integrations.liger.LigerPlugin"
    settings = {"plugins": [*axolotl.example["plugins"], liger], "fix_untrained_tokens": True}
    axolotl.assert_refused(settings, "fix_untrained_tokens is set", f"plugins {liger} is not shown")
    axolotl.assert_has_settings(AXOLOTL, "axolotl.utils.schemas")


def test_without_a_tp_size_the_plug_in_changes_nothing(axolotl):
    reference = axolotl.train("one", FULL)
    axolotl.alone = {}
    run = axolotl.train("listed", FULL)
    assert "hf_autotp:" not in run.output
    assert run.series("loss") == reference.series("loss")


def test_the_example_learns(axolotl):
    assert (axolotl.assert_example_learns().folder / "adapter_model.safetensors").exists()


def test_pictures(axolotl):
    axolotl.add_pictures(in_parts=True)
    as_documented = {"processor_type": "AutoProcessor", "skip_prepare_dataset": True, "remove_unused_columns": False}
    settings = FULL | as_documented | {"base_model": "seeing", "chat_template": "qwen3_5", "sequence_len": 256}
    axolotl.assert_equals_one_process(settings, tp=2, dp=2)
