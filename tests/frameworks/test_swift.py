"""`swift sft` and `swift pt` with the plug-in, against the same command in one process."""

import json

import pytest
from frameworks import NOT_REENTRANT, SGD, Framework
from long_rows import KEPT, OFFLOADED

from hf_autotp.integrations.swift.features import SWIFT

FULL = {"tuner_type": "full"}
ACCURACY = ["token_acc", "eval_token_acc"]


class Swift(Framework):
    name, tp_size, method = "swift", "deepspeed_autotp_size", "sft"
    alone = {"external_plugins": None, "device_map": None}
    saves_final_model = False
    tiny = SGD | {
        "model": "tiny",
        "optim": "sgd",
        "torch_dtype": "float32",
        "fp16": False,
        "lora_dropout": 0.0,
        "per_device_eval_batch_size": 3,
    }

    def command(self, file, ranks):
        return [*([] if ranks is None else [f"NPROC_PER_NODE={ranks}"]), "swift", self.method, file]


@pytest.fixture
def swift(tmp_path):
    return Swift(tmp_path)


def test_full_fine_tuning_reads_only_shards_whatever_the_device_map(swift):
    settings = FULL | {"device_map": "cuda:0", "num_train_epochs": 2}
    run, reference = swift.assert_equals_one_process(settings, tp=2, also=ACCURACY)
    assert run.state["epoch"] == 2
    assert max(reference.series("token_acc")) > 0
    swift.assert_reads_only_shards(run, reference, tp=2)
    assert (run.folder / "last-checkpoint").resolve() == run.checkpoints[-1]
    assert json.loads((run.checkpoints[-1] / "args.json").read_text())["template"] == "chatml"


def test_lora_sees_all_rows_resumes_on_another_layout_and_merges(swift):
    adamw = {"optim": "adamw_torch", "adam_epsilon": 1e-4, "learning_rate": 1e-2, "lorap_lr_ratio": 4}
    last = swift.assert_resumes_on_another_layout(adamw | {"deepspeed": "zero2"}, also=ACCURACY).checkpoints[-1]
    swift.call("merge", ["swift", "export", "--adapters", last, "--merge_lora", "true", "--use_hf", "true"])
    swift.assert_merged(last.with_name(f"{last.name}-merged"))


def test_packing_under_zero3(swift):
    settings = FULL | {"packing": True, "packing_length": 100, "num_train_epochs": 2, "deepspeed": "zero3"}
    swift.assert_equals_one_process(settings, tp=2, dp=2, also=ACCURACY)


def test_qlora_with_a_loss_that_weighs_its_tokens(swift):
    four_bits = {"quant_method": "bnb", "quant_bits": 4, "bnb_4bit_compute_dtype": "float32"}
    swift.assert_equals_one_process(four_bits | {"is_binary_loss_scale": False}, tp=2, also=ACCURACY)


def test_streamed_pretraining(swift):
    swift.method = "pt"
    stream = {"dataset": "out/chat/texts.jsonl", "streaming": True, "split_dataset_ratio": 0, "max_steps": 7}
    swift.assert_equals_one_process(FULL | stream, tp=2, dp=2)


def test_the_default_global_batch_counts_replicas(swift):
    settings = swift.example | swift.tiny | {"gradient_accumulation_steps": None, "max_steps": 1}
    assert "global batch 16 = micro-batch 4 x accumulation 4" in swift.run("ranks", settings, ranks=2).output


def test_it_keeps_the_global_batch(swift):
    plugin = swift.folder / swift.example["external_plugins"]
    plugin.write_text(plugin.read_text().replace("register()", "register(autotp_keep_global_batch=True)"))
    swift.keeps_global_batch = True
    swift.assert_equals_one_process(FULL, tp=2)


def test_saves_in_the_background(swift):
    plugin = swift.folder / swift.example["external_plugins"]
    plugin.write_text(plugin.read_text().replace("register()", "register(autotp_async_save=True)"))
    run = swift.assert_saves_in_the_background(FULL)
    assert (run.folder / "last-checkpoint").resolve() == run.checkpoints[-1]


def test_offloaded_activations_and_kept_attention(swift):
    plugin = swift.folder / swift.example["external_plugins"]
    plugin.write_text(plugin.read_text().replace("register()", f"register(**{OFFLOADED | KEPT})"))
    swift.assert_offloads_and_keeps_attention(NOT_REENTRANT)


def test_what_is_not_shown_equal_is_refused_at_once(swift):
    settings = {"tuner_type": "vera", "resume_only_model": True}
    swift.assert_refused(settings, "--tuner_type vera is not shown", "--resume_only_model is set")
    swift.assert_has_settings(SWIFT, "swift")


def test_the_example_learns(swift):
    swift.assert_example_learns()


def test_pictures(swift):
    """ms-swift replaces the forward of Qwen3.5's mixers, which therefore stay whole."""
    swift.add_pictures()
    swift.tuned_path = "sequence parallelism is off, the chunked loss is on"
    settings = FULL | {"model": "seeing", "model_type": "qwen3_5", "template": "qwen3_5", "freeze_vit": False}
    swift.assert_equals_one_process(settings | {"max_length": 256}, tp=2, dp=2)
