"""The launcher in the recipe's environment, against `llamafactory-cli train` in one process at its own pins."""

import json
import tarfile

import pytest
from background_saves import ASYNC
from commands import output_of, start, torchrun
from frameworks import KEEPS_GLOBAL_BATCH, SGD, Framework
from long_rows import KEPT, OFFLOADED

from hf_autotp.integrations.llamafactory.features import LLAMA_FACTORY

FULL = {"finetuning_type": "full", "lora_target": None}
TOKENS = ["num_input_tokens_seen"]


class LlamaFactory(Framework):
    name, tp_size, stock_environment = "llamafactory", "autotp_size", "llamafactory-stock"
    alone = {}
    tiny = SGD | {
        "model_name_or_path": "tiny",
        "optim": "sgd",
        "bf16": False,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "per_device_eval_batch_size": 3,
        "include_num_input_tokens_seen": "non_padding",
    }

    def command(self, file, ranks):
        if ranks is None and self.stock_environment:
            return ["llamafactory-cli", "train", file]
        if ranks is None:
            return ["python", "-m", "hf_autotp.integrations.llamafactory", file]
        return [*torchrun(ranks), "-m", "hf_autotp.integrations.llamafactory", file]


@pytest.fixture
def factory(tmp_path):
    return LlamaFactory(tmp_path)


@pytest.fixture
def shipped_config(tmp_path):
    """The ZeRO-2 AutoTP config, which is in LLaMA-Factory's source archive and not in its wheel."""
    release = f"llamafactory-{LLAMA_FACTORY.tested}"
    options = ["--no-deps", "--no-binary", "llamafactory", "--dest", tmp_path]
    output_of(start(["pip", "download", *options, release.replace("-", "==")]))
    with tarfile.open(tmp_path / f"{release}.tar.gz") as archive:
        archive.extract(member := f"{release}/examples/deepspeed/ds_z2_autotp_config.json", tmp_path, filter="data")
    return str(tmp_path / member)


def test_full_fine_tuning_with_the_shipped_config_reads_only_shards(factory, shipped_config):
    """LLaMA-Factory always asks for a `device_map`. The config alone gives the TP size."""
    settings = FULL | {
        "deepspeed": shipped_config,
        "autotp_size": None,
        "num_train_epochs": 2,
        "compute_accuracy": True,
    }
    run, reference = factory.assert_equals_one_process(settings, tp=2, dp=2, also=["eval_accuracy", *TOKENS])
    assert run.state["epoch"] == 2
    factory.assert_reads_only_shards(run, reference, tp=2)


def test_lora_resumes_on_another_layout(factory):
    adamw = {"optim": "adamw_torch", "adam_epsilon": 1e-4, "learning_rate": 1e-2, "loraplus_lr_ratio": 4.0}
    factory.assert_resumes_on_another_layout(adamw | {"gradient_checkpointing": True}, also=TOKENS)


def test_qlora(factory):
    factory.assert_equals_one_process({"quantization_bit": 4}, tp=2)


def test_packed_rows_and_frozen_layers(factory):
    frozen = FULL | {"finetuning_type": "freeze", "freeze_trainable_layers": 1}
    factory.assert_equals_one_process(frozen | {"neat_packing": True, "num_train_epochs": 3}, tp=2)


def test_pretraining(factory):
    """At its own pins, transformers counts each row's first label too, so here one process has the recipe's."""
    factory.stock_environment = None
    texts = {"texts": {"file_name": "texts.jsonl", "columns": {"prompt": "text"}}}
    (factory.folder / "out/chat/dataset_info.json").write_text(json.dumps(texts))
    settings = {"stage": "pt", "dataset_dir": "out/chat", "dataset": "texts", "cutoff_len": 24}
    factory.assert_equals_one_process(FULL | settings, tp=2)


def test_it_keeps_the_global_batch(factory):
    factory.keeps_global_batch = True
    factory.assert_equals_one_process(FULL | KEEPS_GLOBAL_BATCH, tp=2)


def test_saves_in_the_background(factory):
    factory.assert_saves_in_the_background(FULL | ASYNC)


def test_offloaded_activations_and_kept_attention(factory):
    factory.assert_offloads_and_keeps_attention(OFFLOADED | KEPT)


def test_what_is_not_shown_equal_is_refused_at_once(factory):
    factory.assert_refused({"stage": "dpo", "use_muon": True}, "stage dpo is not shown", "use_muon is set")
    factory.assert_has_settings(LLAMA_FACTORY, "llamafactory")


def test_the_example_learns(factory):
    assert (factory.assert_example_learns().folder / "adapter_model.safetensors").exists()


def test_pictures(factory):
    factory.add_pictures()
    factory.stock_environment = None
    file = factory.folder / "examples/frameworks/dataset_info.json"
    file.write_text(file.read_text().replace('"columns": {', '"columns": {"images": "images", '))
    settings = FULL | {"model_name_or_path": "seeing", "template": "qwen3_5_nothink", "freeze_vision_tower": False}
    factory.assert_equals_one_process(settings, tp=2, dp=2)
