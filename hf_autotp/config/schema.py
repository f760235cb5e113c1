"""The keys of a DeepSpeed config and the types of their values, from DeepSpeed's own models wherever it has one."""

from collections.abc import Iterator
from typing import Any, get_args

from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.compile.config import CompileConfig
from deepspeed.monitor.config import CometConfig, CSVConfig, TensorBoardConfig, WandbConfig
from deepspeed.runtime.config import HybridEngineConfig
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import BaseModel, NonNegativeFloat, PositiveInt

# A section maps each key to a type or to another section. The type `dict` stands for a section with free keys.
Section = dict[str, Any]

# Other spellings of a key, by the section that they stand in.
SYNONYMS: dict[tuple[str, str], str] = {
    ("", "bfloat16"): "bf16",
    ("zero_optimization", "stage3_gather_fp16_weights_on_model_save"): "stage3_gather_16bit_weights_on_model_save",
    ("zero_optimization", "gather_fp16_weights_on_model_save"): "stage3_gather_16bit_weights_on_model_save",
    ("zero_optimization", "cpu_offload_params"): "cpu_offload_param",
}


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _from_model(path: str, model: type[BaseModel]) -> Section:
    section: Section = {}
    for name, field in model.model_fields.items():
        key = field.alias or name
        if key != name:
            SYNONYMS[path, name] = key
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
        section[key] = field.rebuild_annotation() if inner is None else _from_model(join(path, key), inner)
    return section


_MODELS = {
    "zero_optimization": DeepSpeedZeroConfig,
    "tensor_parallel": TPTrainingConfig,
    "bf16": DeepSpeedBF16Config,
    "fp16": DeepSpeedFP16Config,
    "comms_logger": CommsLoggerConfig,
    "compile": CompileConfig,
    "comet": CometConfig,
    "csv_monitor": CSVConfig,
    "hybrid_engine": HybridEngineConfig,
    "tensorboard": TensorBoardConfig,
    "wandb": WandbConfig,
}
_FREE_SECTIONS = """activation_checkpointing aio autotuning checkpoint data_efficiency datastates expert_parallel
    flops_profiler pipeline quantization timers weight_quantization"""
_SWITCHES = """dataloader_drop_last deterministic_mode disable_allgather disable_python_gc dump_state
    managed_gradient_accumulation memory_breakdown prescale_gradients use_data_before_expert_parallelism
    wall_clock_breakdown zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"""
_COUNTS = """data_parallel_size gradient_accumulation_steps sequence_parallel_size train_batch_size
    train_micro_batch_size_per_gpu vocabulary_size"""

SCHEMA: Section = {
    **{key: _from_model(key, model) for key, model in _MODELS.items()},
    **dict.fromkeys(_FREE_SECTIONS.split(), dict),
    **dict.fromkeys(_SWITCHES.split(), bool),
    **dict.fromkeys(_COUNTS.split(), PositiveInt),
    "communication_data_type": str,
    "data_types": {"buffer_dtype": str, "grad_accum_dtype": str, "keep_in_fp32_modules": list, "param_dtype": str},
    "gradient_allreduce_op": str,
    "gradient_clipping": NonNegativeFloat,
    "gradient_predivide_factor": float,
    "log_level": str,
    "optimizer": {"type": str, "params": dict, "legacy_fusion": bool},
    "scheduler": {"type": str, "params": dict},
    "seq_parallel_communication_data_type": str,
    "steps_per_print": int | float,
    "torch_autocast": {"enabled": bool, "dtype": str, "lower_precision_safe_modules": list},
}
SCHEMA["tensor_parallel"].update(autotp_size=PositiveInt, dtype=Any)


def all_paths(section: Section = SCHEMA, path: str = "") -> Iterator[str]:
    for key, kind in section.items():
        yield join(path, key)
        if isinstance(kind, dict):
            yield from all_paths(kind, join(path, key))
