"""The config reader: any way of writing a config means the same, and a mistake is named."""

import base64
import json
import re
from copy import deepcopy
from inspect import signature

import pytest
from commands import ROOT
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DeepSpeedConfig
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_autotp.config.resolve import read_config, resolve_config
from hf_autotp.config.schema import all_paths

seeded = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])

CONFIGS = st.fixed_dictionaries(
    {
        "tensor_parallel": st.fixed_dictionaries({"autotp_size": st.sampled_from([1, 2, 4, 8])}),
        "zero_optimization": st.fixed_dictionaries(
            {"stage": st.integers(1, 2)},
            optional={
                "overlap_comm": st.booleans(),
                "reduce_bucket_size": st.integers(1, 10**9),
                "stage3_gather_16bit_weights_on_model_save": st.booleans(),
                "offload_optimizer": st.fixed_dictionaries({"device": st.sampled_from(["cpu", "none"])}),
            },
        ),
    },
    optional={
        "bf16": st.fixed_dictionaries({"enabled": st.booleans()}),
        "gradient_clipping": st.sampled_from([0.0, 0.5, 1.0]),
        "wall_clock_breakdown": st.booleans(),
        "optimizer": st.just({"type": "AdamW", "params": {"lr": 3e-05, "betas": [0.9, 0.95], "eps": "auto"}}),
    },
)


@st.composite
def as_typed(draw, value):
    """JSON text for `value`, with the liberties that people take."""
    if isinstance(value, dict):
        keys = draw(st.permutations(list(value)))
        lines = [
            f"{json.dumps(draw(st.sampled_from([key, key.upper(), key.title()])))}: {draw(as_typed(value[key]))}"
            for key in keys
        ]
        comment = draw(st.sampled_from(["", "// why\n", "# why\n", "/* why */", '"_comment": "why",']))
        return "{\n" + comment + ",\n".join(lines) + draw(st.sampled_from(["", ","])) + "\n}"
    if isinstance(value, bool):
        return draw(st.sampled_from([json.dumps(value), f'"{value}"', f'"{json.dumps(value)}"', str(value)]))
    if isinstance(value, int | float):
        return draw(st.sampled_from([str(value), f'"{value}"', f"{value:.9e}", f'"{value:.9e}"']))
    return json.dumps(value)


@seeded
@given(CONFIGS, st.data(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]), st.booleans())
def test_any_way_of_saving_a_config_reads_the_same(tmp_path, config, data, encoding, windows):
    file = tmp_path / "config.json"
    file.write_text(data.draw(as_typed(config)), encoding=encoding, newline="\r\n" if windows else "\n")
    assert json.dumps(read_config(file), sort_keys=True) == json.dumps(config, sort_keys=True)


@seeded
@given(CONFIGS)
def test_deepspeed_reads_what_we_read_and_reading_again_changes_nothing(config):
    untouched = deepcopy(config)
    resolved = resolve_config(config, None, 8)
    theirs = DeepSpeedConfig(
        {key: value for key, value in resolved.items() if value != "auto"} | {"train_batch_size": 1}
    )

    assert config == untouched
    assert resolve_config(resolved, None, 8) == resolved
    assert theirs.tensor_parallel_config.autotp_size == config["tensor_parallel"]["autotp_size"]
    assert theirs.zero_optimization_stage == config["zero_optimization"]["stage"]
    assert theirs.bfloat16_config.enabled == config.get("bf16", {}).get("enabled", False)


@seeded
@given(
    st.sampled_from([path for path in all_paths() if path.count(".") < 2 and len(path.split(".")[-1]) > 4]), st.data()
)
def test_a_key_with_a_letter_too_many_is_refused_by_name(path, data):
    *section, key = path.split(".")
    place = data.draw(st.integers(1, len(key)))
    typo = key[:place] + "q" + key[place:]
    with pytest.raises(ValueError, match=f"{typo} is not a DeepSpeed key. Did you mean {re.escape(path)}\\?"):
        read_config({section[0]: {typo: 1}} if section else {typo: 1})


KEYS = st.sampled_from(sorted({path.split(".")[-1] for path in all_paths()}))
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@seeded
@given(st.sampled_from(sorted(all_paths())), JUNK, st.integers(0, 200))
def test_junk_and_cut_off_files_give_a_config_or_our_own_error(tmp_path, path, junk, length):
    for key in reversed(path.split(".")):
        junk = {key: junk}
    text = json.dumps(junk)
    (tmp_path / "config.json").write_text(text[:length])
    try:
        outcome = read_config(tmp_path / "config.json")
    except ValueError as error:
        outcome = str(error)
    assert outcome.startswith("In DeepSpeed config: ") if isinstance(outcome, str) else length >= len(text)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"bfloat16": {"enabled": True}}, {"bf16": {"enabled": True}}),
        ({"bf16": True, "zero_optimization": True}, {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}),
        ({"zero_optimization": {"cpu_offload": True}}, {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}),
        (
            {"zero_optimization": {"prefetch_bucket_size": 9.4}},
            {"zero_optimization": {"stage3_prefetch_bucket_size": 9}},
        ),
        (
            {
                "zero_optimization": {
                    "gather_16bit_weights_on_model_save": True,
                    "stage3_gather_16bit_weights_on_model_save": False,
                }
            },
            {"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True}},
        ),
        ({"tensorboard": {"job_name": "007"}}, {"tensorboard": {"job_name": "007"}}),
        ({"flops_profiler": {"enabled": "false"}}, {"flops_profiler": {"enabled": False}}),
        ('{"gradient_clipping": 1}', {"gradient_clipping": 1.0}),
        (base64.urlsafe_b64encode(b'{"dump_state": true}').decode(), {"dump_state": True}),
    ],
)
def test_older_and_looser_forms(typed, meant):
    assert read_config(typed) == meant


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ROOT / "tests/configs/refuse-misspelt.json", "tensor_parallell .* Did you mean tensor_parallel"),
        (ROOT / "tests/configs/refuse-misplaced.json", 'tensor_parallel.tp.tp_size does not set .*"autotp_size"'),
        (ROOT / "tests/configs/refuse-twice.json", "tensor_parallel.autotp_size is given twice"),
        (ROOT / "tests/configs/gone.json", "gone.json cannot be read: No such file"),
        (ROOT / "tests/configs", "cannot be read: Is a directory"),
        ({"autotp_size": 2}, "autotp_size does not set the TP size"),
        ({"zero_optimization": {"tensor_parallel": {"autotp_size": 2}}}, "zero_optimization.tensor_parallel does not"),
        ({"pipeline": {"tp_size": 2}}, "pipeline.tp_size does not set the TP size"),
        ({"tensor_parallel": 2}, 'must be a section such as {"autotp_size"'),
        ({"stage": 2}, "Move it to zero_optimization.stage"),
        ({"bf16": {}, "BF16": {}}, "bf16 is given twice"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "bf16 is given under two names"),
        ({"amp": {"enabled": True}}, "amp is gone from DeepSpeed"),
        ({"bf16": {"enabled": "maybe"}}, "bf16.enabled is 'maybe'"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage is 4"),
        ({"zero_optimization": {"stage": 3, "reflow": {}}}, "reflow.*Delete it"),
        (
            {
                "zero_optimization": {"stage": 3, "zero_quantized_gradients": True},
                "tensor_parallel": {"autotp_size": 2},
            },
            "zero_quantized_gradients.*mix TP shards",
        ),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, 'offload_param.device.*Use "cpu"'),
        ({"tensor_parallel": {"preset_model": "lama"}}, "preset_model is 'lama', which DeepSpeed does not know"),
        *(
            ({"tensor_parallel": {"partition_config": {"layer_specs": specs}}}, "partition_config cannot be read")
            for specs in ([], [{}], "q_proj", [{"patterns": "q_proj"}], [{"patterns": ["*q_proj"]}])
        ),
        (
            {"tensor_parallel": {"partition_config": {"layer_specs": [{"patterns": ["o"], "partition_typ": "row"}]}}},
            "partition_typ is none of the keys patterns, partition_type",
        ),
        ({"optimizer": {"params": {"lr": 1e-3}}}, "optimizer.type is missing"),
        ({"scheduler": {"type": "", "params": {"warmup_num_steps": 5}}}, "scheduler.type is missing"),
        ({"optimizer": {"type": "AdmaW"}}, "optimizer.type 'AdmaW' .* Did you mean AdamW"),
        ({"optimizer": {"type": "sgd"}}, "Did you mean SGD"),
        ({"optimizer": {"type": "Optimizer"}}, 'Use one such as "AdamW"'),
        ({"scheduler": {"type": "warmup_decay_lr"}}, "scheduler.type 'warmup_decay_lr' .* none of .*WarmupDecayLR"),
        ({"scheduler": {"type": "CosineAnnealingLR", "params": {"T_max": 9}}}, "set lr_scheduler_type or pass"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 5}}}, "Did you mean warmup_num_steps"),
        ({"scheduler": {"type": "WarmupLR", "params": {"every": 5}}}, "every .* of WarmupLR. It takes warmup_min_lr"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "scheduler.params.total_num_steps is missing"),
        *(
            ({"optimizer": {"type": "AdamW", "params": {"betas": [bad, 0.9]}}}, "optimizer.params.betas is ")
            for bad in ("n/a", None, float("nan"))
        ),
        ({"sequence_parallel_size": 2}, "does not support sequence_parallel_size"),
        *(({"tensor_parallel": {"autotp_size": bad}}, "autotp_size is ") for bad in (0, -2, 1.5, True, "two", "auto")),
        ({"tensor_parallel": {"autotp_size": 3}}, "does not divide the 8 processes.*1, 2, 4, 8"),
    ],
)
def test_mistakes_are_named_with_their_fix(config, message):
    with pytest.raises(ValueError, match=message):
        resolve_config(config, None, 8)


@pytest.mark.parametrize("name", ["adamw", "LION", "RMSprop"])
def test_deepspeeds_and_torchs_optimizers_pass(name):
    assert resolve_config({"optimizer": {"type": name}}, None, 8)["optimizer"] == {"type": name}


@pytest.mark.parametrize("name", lr_schedules.VALID_LR_SCHEDULES)
def test_every_setting_of_deepspeeds_schedulers_passes(name):
    keys = signature(getattr(lr_schedules, name)).parameters.keys() - {"optimizer"}
    section = {"type": name, "params": dict.fromkeys(keys, 1)}
    assert resolve_config({"scheduler": section}, None, 8)["scheduler"] == section


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        (" " * 1_000_001, "over 1 MB"),
        ('{"a":' * 50 + "1" + "}" * 50, "nested more than"),
        ("[" * 100_000, "nested more than"),
        ('{\n"bf16": {"enabled": true}}}', "not valid JSON at line 2"),
        ("[1]", "must be a section"),
    ],
    ids=["empty", "huge", "deep", "absurd", "brace", "list"],
)
def test_files_that_are_no_config(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        resolve_config(tmp_path / "config.json", None, 8)


def test_the_flag_and_a_config_must_agree():
    config = {"tensor_parallel": {"autotp_size": 2}}
    assert resolve_config(config, 2, 8) == resolve_config(None, 2, 8)
    with pytest.raises(ValueError, match="autotp_size is 2 in DeepSpeed config, but 4 in the autotp_size argument"):
        resolve_config(config, 4, 8)


def test_the_launchers_flags_are_merged_and_must_agree(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu")
    zero = resolve_config(None, 2, 8)["zero_optimization"]

    assert (zero["stage"], zero["offload_optimizer"]) == (2, {"device": "cpu"})
    with pytest.raises(ValueError, match="stage is 2 in accelerate launch, but 1 in DeepSpeed config"):
        resolve_config({"zero_optimization": {"stage": 1}}, 2, 8)
