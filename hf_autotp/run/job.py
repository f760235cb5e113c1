"""Defines the job, which every front resolves once and then has shard its model."""

import warnings
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import nn

from hf_autotp._upstream import shape_of, untested_releases
from hf_autotp.config.normalise import Config
from hf_autotp.config.resolve import lookup, resolve_config
from hf_autotp.config.tp_specs import users_tp_specs
from hf_autotp.engine.distribute import distribute, require_distributable
from hf_autotp.engine.sharded_model import Placement, ShardedModel, record_of, records_in
from hf_autotp.errors import RefusalError
from hf_autotp.log import logger
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import LeftOutOfCopies
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.parallel.replay import PLAIN_REPLAY, Replay, use_replay
from hf_autotp.run.low_precision import describe_precisions, require_fp8, settle_precisions
from hf_autotp.sharding.capabilities import ALL_EXTRAS, Extra, Extras, describe
from hf_autotp.sharding.plan import Plan, build_plan, plan_without_tp
from hf_autotp.verify.dry_run import proven_plan
from hf_autotp.weights.gathering import count_parameters
from hf_autotp.weights.saving import serve_save_pretrained

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"

_SAFE_ACCUMULATION = 0.25  # times the type's rounding step: 32 micro-batches in bf16, and 256 in fp16


@dataclass(frozen=True)
class Job(LeftOutOfCopies):
    """A DeepSpeed config with the ranks that carry it out.

    All ranks must call its methods. Its batch sizes and its dtype are known once it has been `completed`.
    """

    config: Config
    mesh: Mesh
    is_undecided: bool = False  # whether the planner is yet to choose the layout. Until then, the mesh has no TP.
    checks: bool = True  # whether a plan that needs a dry run gets one
    is_fp8: bool = False  # whether the trained model's wide layers multiply in FP8
    deals_experts: bool = True  # where the plan finds that they suit it
    replay: Replay = PLAIN_REPLAY

    @property
    def dtype(self) -> torch.dtype:
        enabled = (dtype for name, dtype in HALF_TYPES.items() if self.config[name]["enabled"])
        return next(enabled, torch.float32)

    @property
    def zero_stage(self) -> int:
        return self.config["zero_optimization"]["stage"]

    @property
    def micro_batch(self) -> int:
        return self.config[MICRO_BATCH]

    @property
    def accumulation(self) -> int:
        return self.config[ACCUMULATION]

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.mesh.dp.size

    @property
    def extras(self) -> Extras:
        """Returns those that the user's settings allow a plan."""
        return ALL_EXTRAS if self.deals_experts else ALL_EXTRAS - {Extra.EXPERT_PARALLEL}

    def keeping_global_batch(self) -> "Job":
        """Returns the job with the config's accumulation, if that is a number, multiplied by the TP size."""
        if self.config.get(ACCUMULATION, "auto") == "auto":
            return self
        return replace(self, config=self.config | {ACCUMULATION: self.config[ACCUMULATION] * self.mesh.tp.size})

    def completed(
        self,
        micro_batch: int,
        accumulation: int,
        precision_flags: Collection[str],
        model_dtype: torch.dtype | None,
        micro_batch_name: str = MICRO_BATCH,
    ) -> "Job":
        """Returns the job with the settings that only a front knows. `micro_batch_name` is the user's word for it."""
        config = deepcopy(self.config)
        if self.is_undecided:  # our defaults depend on the layout, so they were left out
            config = resolve_config(config, 1, self.mesh.size) or config
        for key, value in ((MICRO_BATCH, micro_batch), (ACCUMULATION, accumulation)):
            if config[key] == "auto":
                config[key] = value
        _settle_global_batch(config, micro_batch, accumulation, self.mesh, micro_batch_name)
        _settle_precision(config, precision_flags, model_dtype)
        _settle_engine_choices(config)
        return replace(self, config=config, is_undecided=False)

    def plan(self, model: nn.Module) -> Plan | None:
        """Returns all that the structure of `model` allows, or None if it is sharded already."""
        return None if shardings_of(model) else self._make_plan(model, ALL_EXTRAS)

    def distribute(self, model: nn.Module, plan: Plan | None) -> ShardedModel:
        """Gives each rank its part of `model`, after any dry run. A refused model is left as it was."""
        require_distributable(model, self.dtype, self.config)
        if self.is_fp8:
            require_fp8(model, self.mesh, self.dtype)
        if not shardings_of(model):
            self.mesh.barrier(f"place a model of {sum(shape_of(p).numel() for p in model.parameters()):,} parameters")
        if plan is not None and not self.mesh.tp.is_simulated:
            plan = proven_plan(model, plan, self._make_plan, self.mesh, self.checks)
        sharded = distribute(model, plan, self.mesh, self.dtype, self.config)
        serve_save_pretrained(model, self.mesh)
        return sharded

    def distribute_frozen(self, model: nn.Module) -> None:
        """Gives each rank its part of a second model, which is not trained, and so never multiplies in FP8."""
        replace(self, is_fp8=False).distribute(model, self.plan(model))

    def prepare_for_engine(self, model: nn.Module) -> ShardedModel:
        """Readies a distributed model for a new engine.

        Meanwhile, the script may have changed its settings, or given the model to another trainer.
        """
        sharded = record_of(model)
        if sharded is None or sharded.module is not model or sharded.placement != Placement.of(self.dtype, self.config):
            sharded = self.distribute(model, self.plan(model))
        for record in records_in(model):
            record.release_engine()
        settle_precisions(sharded, self.dtype, self.is_fp8)
        use_replay(model, self.replay, sharded.replay_hooks)
        self._warn_of_long_accumulation()
        return sharded

    def log_summary(self, sharded: ShardedModel) -> None:
        if self.mesh.rank > 0:
            return
        tp, dp, counts = self.mesh.tp.size, self.mesh.dp.size, count_parameters(sharded.module, self.mesh.tp.size)
        parts = [f"{held / counts.total:.1%}" for held in counts.by_rank]
        holding = f"each rank holds {parts[0]}" if len(set(parts)) == 1 else f"the ranks hold {', '.join(parts)}"
        dtype = str(self.dtype).removeprefix("torch.")
        lines = [
            f"hf_autotp: TP {tp} x DP {dp}, ZeRO-{self.zero_stage}, {dtype} on {self.mesh.device.type}",
            f"global batch {self.global_batch} = micro-batch {self.micro_batch} x accumulation {self.accumulation} "
            f"x DP {dp}",
            f"{counts.total:,} parameters, of which {holding}",
        ]
        if (plan := sharded.plan) is not None:
            lines += [describe(plan.capabilities, plan.fused_ops), *plan.remarks]
        if untested := untested_releases():
            lines.append(f"not tested with {' or '.join(untested)}, so even a built-in family needs the dry run")
        logger.info("\n  ".join([*lines, *describe_precisions(sharded.module)]))

    def _make_plan(self, model: nn.Module, extras: Extras) -> Plan:
        if self.mesh.tp.size == 1:
            return plan_without_tp(model, extras)
        return build_plan(model, self.mesh.tp.size, users_tp_specs(self.config), extras & self.extras)

    def _warn_of_long_accumulation(self) -> None:
        is_wide = lookup(self.config, "data_types.grad_accum_dtype") in ("fp32", "float32", "torch.float32", "float")
        if self.mesh.rank == 0 and not is_wide and self.accumulation * torch.finfo(self.dtype).eps > _SAFE_ACCUMULATION:
            warnings.warn(
                f"gradient_accumulation_steps is {self.accumulation}, and gradients are added up in {self.dtype}, "
                "where so long a sum can be off by 1% or more. For 4 more bytes a trained weight, set "
                '"data_types": {"grad_accum_dtype": "fp32"} in the DeepSpeed config.',
                stacklevel=2,
            )


def _settle_global_batch(
    config: Config, micro_batch: int, accumulation: int, mesh: Mesh, micro_batch_name: str
) -> None:
    """Checks train_batch_size against the true one, and does not pass it on: DeepSpeed wants it times the TP size."""
    given, config["train_batch_size"] = config["train_batch_size"], "auto"
    true_size = micro_batch * accumulation * mesh.dp.size
    if given in ("auto", true_size):
        return
    explanation = (
        f"train_batch_size is {given} in the DeepSpeed config, but a step has {true_size} rows: "
        f"{micro_batch_name} {micro_batch} x gradient_accumulation_steps {accumulation} x {mesh.dp.size} "
        'data-parallel replicas. Set it to "auto", and choose the batch with those two settings.'
    )
    if given != true_size * mesh.tp.size:  # the only number that stock DeepSpeed accepts, so configs have it
        raise RefusalError(explanation)
    warnings.warn(explanation, stacklevel=2)


def _settle_precision(config: Config, flags: Collection[str], model_dtype: torch.dtype | None) -> None:
    """Enables what the flags or the config ask for. Otherwise a 16-bit model keeps its type, as in one process."""
    enabled = {name: lookup(config, f"{name}.enabled") for name in HALF_TYPES}
    asked = [name for name in HALF_TYPES if enabled[name] or name in flags]
    if len(asked) > 1:
        raise RefusalError("Both bf16 and fp16 are set, between the arguments and the DeepSpeed config. Keep one.")
    if asked and enabled[name := asked[0]] is False:
        raise RefusalError(f'{name} is set, but {name}.enabled is false in the DeepSpeed config. Make that "auto".')
    kept = [name for name, dtype in HALF_TYPES.items() if dtype == model_dtype and enabled[name] is None]
    for name in HALF_TYPES:
        config.setdefault(name, {})["enabled"] = name in (asked or kept)


def _settle_engine_choices(config: Config) -> None:
    # accelerate would swap any optimizer for CPU Adam under offload, SGD too.
    config["zero_force_ds_cpu_optimizer"] = False
    config["zero_allow_untested_optimizer"] = True  # we test it ourselves
    # These choose among DeepSpeed's ways to write and read shards, and our checkpoints have one format.
    config.pop("checkpoint", None)
    config["zero_optimization"].pop("elastic_checkpoint", None)
    if config["zero_optimization"]["stage"] == 1:  # it reduces after the step's last backward pass, whichever that is
        config["zero_optimization"].pop("overlap_comm", None)
