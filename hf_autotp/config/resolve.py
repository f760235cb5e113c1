"""Merges the flag, the user's config and the launcher's settings into the one config that the engine gets."""

import warnings
from typing import Any

from hf_autotp.config.launcher import launcher_sources
from hf_autotp.config.normalise import TP_SIZE, Config, normalise
from hf_autotp.config.optimization import check_optimization
from hf_autotp.config.reading import ConfigSource, load
from hf_autotp.config.schema import join
from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.errors import RefusalError

DEFAULTS: Config = {
    "tensor_parallel": {"autotp_size": 1},
    # Stage 1 sends gradients once a step where stage 2 does so for each micro-batch, and TP has divided them already.
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 100_000_000},
    "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at each micro-batch, and nothing reads it
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",  # DeepSpeed's own default would drop max_grad_norm
}
# With DeepSpeed's 1e9 for the first two, prefetching runs ahead until 2 GB of gathered weights lie waiting.
ZERO3_DEFAULTS: Config = {
    "stage3_max_live_parameters": 100_000_000,
    "stage3_max_reuse_distance": 100_000_000,
    "reduce_bucket_size": 50_000_000,
}

# Each key with the values under which a run still equals one process, and the way out.
_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "zero_optimization.zenflow": ((), "Delete it: its delayed updates differ from those of one process."),
    "sequence_parallel_size": ((1,), "Delete it: autotp_size already splits the sequence."),
    "expert_parallel.enabled": ((False,), "Delete it: DeepSpeed's expert parallelism has its own groups."),
    "compile.deepcompile": ((False,), "Delete it; torch_compile=True works."),
    "hybrid_engine.enabled": ((False,), "Delete it; model.generate works on the split model."),
    "gradient_allreduce_op": (("mean",), "Delete it: a sum would multiply the gradient by the DP size."),
    "managed_gradient_accumulation": ((True,), "Delete it: the Trainer sets the accumulation."),
}
_ON_THE_HOST = 'Use "cpu": checkpoints cannot reach state that is swapped to NVMe.'
_ZERO3_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), _ON_THE_HOST),
    "zero_optimization.offload_param.device": (("none", "cpu"), _ON_THE_HOST),
    "zero_optimization.offload_optimizer.super_offload": ((False,), "Delete it: its state is in another process."),
    "zero_optimization.reflow": ((), "Delete it: its optimizer steps outside the order that checkpoints rely on."),
}
_TP_ZERO3_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "zero_optimization.zero_quantized_gradients": (
        (False,),
        "It would mix TP shards: delete it, or use autotp_size=1.",
    ),
    "zero_optimization.enable_sanity_checks": ((False,), "Delete it: it expects all ranks to have the same shards."),
}


def resolve_config(deepspeed: ConfigSource | None, autotp_size: int | str | None, ranks: int) -> Config | None:
    """Returns the config for a job of `ranks` processes, or None if nothing asks for DeepSpeed."""
    refuse_auto(autotp_size)
    if (config := merge_sources(deepspeed, autotp_size)) is None:
        return None
    if is_zero3(config):
        _fill(config["zero_optimization"], ZERO3_DEFAULTS)
    _fill(config, DEFAULTS)
    _check_limits(config)
    check_optimization(config)
    users_tp_specs(config)
    _check_tp_size(tp_size_of(config), ranks)
    if config["zero_optimization"]["stage"] == 0:
        warnings.warn(
            "ZeRO stage 0 runs as stage 1, which makes the same updates in no more memory. At stage 0 DeepSpeed "
            "reports a wrong gradient norm, or none.",
            stacklevel=2,
        )
        config["zero_optimization"]["stage"] = 1
    return config


def merge_sources(deepspeed: ConfigSource | None, autotp_size: int | str | None) -> Config | None:
    """Returns what the user has set, without our defaults."""
    sources = launcher_sources()
    if deepspeed or deepspeed == {}:
        is_file = not isinstance(deepspeed, dict) and "{" not in str(deepspeed)
        sources[f"DeepSpeed config {deepspeed!s:.200}" if is_file else "DeepSpeed config"] = deepspeed
    if autotp_size is not None:
        sources["the autotp_size argument"] = {"tensor_parallel": {"autotp_size": autotp_size}}
    if not sources:
        return None

    config: Config = {}
    origins: dict[str, str] = {}
    for origin, source in sources.items():
        _merge(config, read_config(source, origin), origin, origins)
    return config


def refuse_auto(autotp_size: int | str | None) -> None:
    if autotp_size == "auto":
        raise RefusalError('autotp_size="auto" needs a Trainer. For a loop, take the number from `hf-autotp plan`.')


def read_config(source: ConfigSource, origin: str = "DeepSpeed config") -> Config:
    try:
        return normalise(load(source))
    except ValueError as error:
        raise RefusalError(f"In {origin}: {error}") from None


def tp_size_of(config: Config) -> int:
    return lookup(config, TP_SIZE)


def is_zero3(config: Config) -> bool:
    return lookup(config, "zero_optimization.stage") == 3


def lookup(config: Config, path: str) -> Any:
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _merge(config: Config, addition: Config, origin: str, origins: dict[str, str], path: str = "") -> None:
    for key, value in addition.items():
        where = join(path, key)
        if isinstance(value, dict):
            _merge(config.setdefault(key, {}), value, origin, origins, where)
        elif config.get(key, "auto") == "auto":
            config[key], origins[where] = value, origin
        elif value not in ("auto", config[key]):
            raise RefusalError(
                f"{where} is {config[key]!r} in {origins[where]}, but {value!r} in {origin}. Set it in one place, or "
                "to the same value in both."
            )


def _fill(config: Config, defaults: Config) -> None:
    for key, value in defaults.items():
        if isinstance(value, dict):
            _fill(config.setdefault(key, {}), value)
        else:
            config.setdefault(key, value)


def _check_limits(config: Config) -> None:
    limits = dict(_LIMITS)
    if is_zero3(config):
        limits |= _ZERO3_LIMITS | (_TP_ZERO3_LIMITS if tp_size_of(config) > 1 else {})
    for path, (allowed, way_out) in limits.items():
        if (value := lookup(config, path)) is not None and value not in allowed:
            raise RefusalError(f"hf_autotp does not support {path} = {value!r:.60} in the DeepSpeed config. {way_out}")


def _check_tp_size(tp_size: int, ranks: int) -> None:
    if ranks % tp_size == 0:
        return
    if ranks == 1:
        raise RefusalError(
            f"autotp_size={tp_size} needs {tp_size} processes or a multiple of that, but this is the only one. Start "
            f"the script with `accelerate launch --use_deepspeed --num_processes {tp_size}` (on CPU, accelerate starts "
            f"one process without --use_deepspeed) or `torchrun --nproc_per_node {tp_size}`."
        )
    divisors = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
    raise RefusalError(
        f"autotp_size={tp_size} does not divide the {ranks} processes of this job. Use one of {divisors}."
    )
