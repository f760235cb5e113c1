"""Reinforcement learning with GRPO and RLOO."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from math import ceil
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import send_to_device
from torch import Tensor, nn

from hf_autotp.checkpoint.manifest import files_of
from hf_autotp.engine.sharded_model import records_in
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily
from hf_autotp.planner.terms import Method
from hf_autotp.training.state import with_engine
from hf_autotp.trl.generation_batch import GENERATION_BATCH_NAME, GenerationBatch
from hf_autotp.trl.leader import run_on_leader
from hf_autotp.trl.metrics import Sizes
from hf_autotp.trl.online import Online, OnlineRunState, loss_mask_of
from hf_autotp.trl.reference import reference_stand_ins, with_reference
from hf_autotp.trl.replicas import ReplicaAccelerator

_CLIP_MEANS = "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio"
_CLIP_EXTREMES = "clip_ratio/low_min", "clip_ratio/high_max"
_LOGP_DIFFERENCES = "sampling/sampling_logp_difference/mean", "sampling/sampling_logp_difference/max"
_SAMPLING_RATIOS = [
    *(f"sampling/{raw}importance_sampling_ratio/{kind}" for raw in ("", "raw_") for kind in ("min", "mean", "max")),
    "sampling/frac_modified_importance_sampling_ratio",
]


class ReinforcementRunState(OnlineRunState):
    generation_batch: GenerationBatch  # at the last checkpoint

    def __init__(self, trainer: "Reinforcement", sizes_of: Callable[[Mapping[str, Any]], Sizes], module: str) -> None:
        super().__init__(trainer, sizes_of, module)
        self.method = self._method

    def _method(self) -> Method:
        trainer, args = self.trainer, self.trainer.args
        frozen = [each for each in trainer.reward_funcs if isinstance(each, nn.Module)]
        method = Method(frozen, generation_batch=args.generation_batch_size, holds_cache=not args.use_vllm)
        method = method._replace(completion_len=args.max_completion_length)
        return with_reference(method, trainer, None, is_needed=args.beta != 0)

    def write_files(self, checkpoint: Path) -> None:
        self.generation_batch.write(checkpoint)

    def read_files(self, checkpoint: Path) -> None:
        trainer, mesh = self.trainer, self.mesh
        if getattr(trainer, "use_adaptive_entropy", False):  # TRL has read these from a file that only one node has
            own = trainer.entropy_coef, trainer._last_world_entropy
            trainer.entropy_coef, trainer._last_world_entropy = mesh.broadcast(lambda: own)
        if not trainer.args.ignore_data_skip and mesh.broadcast(lambda: GENERATION_BATCH_NAME in files_of(checkpoint)):
            mesh.broadcast(partial(GenerationBatch.read, checkpoint)).hand_to(trainer, mesh)


class Reinforcement(Online):
    _autotp: ReinforcementRunState

    def create_accelerator_and_postprocess(self) -> None:
        is_planned = getattr(self.args, "autotp_size", None) == "auto"
        super().create_accelerator_and_postprocess()
        if self._autotp.uses_engine:
            _fit_batches(self.args, self._autotp.mesh.dp.size, is_planned)

    @with_engine
    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        mesh, calculate = self._autotp.mesh, super()._calculate_rewards
        models = [each for each in self.reward_funcs if isinstance(each, nn.Module) and records_in(each)]

        def lead(*calls: Callable[..., Any]) -> Tensor:
            joint = {id(model): _JointModel(call) for model, call in zip(models, calls, strict=True)}
            with temporarily(self, reward_funcs=[joint.get(id(each), each) for each in self.reward_funcs]):
                return calculate(*args, **kwargs).cpu()

        scorers = [partial(_run_reward_model, model, mesh.device) for model in models]
        return run_on_leader(mesh, "runs the reward functions", lead, scorers).to(mesh.device)

    @with_engine
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._autotp.mesh.barrier("save a checkpoint")
        self._autotp.generation_batch = GenerationBatch.gather(self, self._autotp.mesh)
        super()._save_checkpoint(*args, **kwargs)


class GRPOTrainer(Reinforcement, trl.GRPOTrainer):
    """A `trl.GRPOTrainer` that shards the policy, its reference and the reward models over `args.autotp_size` ranks.

    All ranks must call its methods. Its `accelerator` counts and gathers replicas.
    """

    @wraps(trl.GRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        run = self._autotp = ReinforcementRunState(self, partial(_sizes_in_grpo, self), "grpo_trainer")
        with run.building(args, reference_stand_ins(self)):
            super().__init__(model, reward_funcs, args, *others, **options)
        if run.uses_engine and self.use_vllm and self.vllm_generation.return_sampling_mask:
            raise RefusalError(
                "The vLLM server returns a sampling mask for top_k, top_p or min_p, which hf_autotp cannot score. "
                "Start it without --return-sampling-mask, or set vllm_importance_sampling_correction=False."
            )

    @with_engine
    def get_high_entropy_mask(self, *args: Any, **kwargs: Any) -> Tensor:
        # This gather enters the loss, unlike those for the metrics, which stay in their replica.
        with temporarily(self.accelerator, gather=partial(ReplicaAccelerator.gather, self.accelerator)):
            return super().get_high_entropy_mask(*args, **kwargs)


class RLOOTrainer(Reinforcement, trl.RLOOTrainer):
    """A `trl.RLOOTrainer` that shards the policy, its reference and the reward models over `args.autotp_size` ranks.

    All ranks must call its methods. Its `accelerator` counts and gathers replicas.
    """

    @wraps(trl.RLOOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, model: Any, reward_funcs: Any, args: Any = None, *others: Any, **options: Any) -> None:
        self._autotp = ReinforcementRunState(self, _sizes_in_rloo, "rloo_trainer")
        with self._autotp.building(args, reference_stand_ins(self)):
            super().__init__(model, reward_funcs, args, *others, **options)


class _JointModel(nn.Module):
    """Stands for a sharded reward model on the leader. TRL tells a model from a function by its class."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    def forward(self, **inputs: Tensor) -> Any:
        return self._call(**send_to_device(inputs, "cpu"))


def _run_reward_model(model: nn.Module, device: torch.device, **inputs: Tensor) -> Any:
    with torch.inference_mode(False), torch.no_grad():  # the leader comes from inside TRL's inference mode
        return model(**send_to_device(inputs, device))


def _fit_batches(args: Any, replicas: int, is_planned: bool) -> None:
    """Fits the sizes that the config has derived to the layout."""
    rows = args.per_device_train_batch_size * replicas
    if is_planned:
        args.steps_per_generation = args.generation_batch_size // rows
    if args.generation_batch_size != rows * args.steps_per_generation:
        raise RefusalError(
            f"generation_batch_size is {args.generation_batch_size}, but {replicas} replicas take "
            f"{rows * args.steps_per_generation} rows in steps_per_generation micro-batches. Import the config from "
            "hf_autotp.trl, and give the batch sizes to its constructor."
        )
    # A replica evaluates its batch alone, so that must hold all completions of its prompts.
    completions = args.num_generations_eval or args.num_generations
    args.per_device_eval_batch_size = ceil(args.per_device_eval_batch_size / completions) * completions


def _sizes_in_grpo(trainer: GRPOTrainer, inputs: Mapping[str, Tensor]) -> Sizes:
    """Returns what each of a micro-batch's metrics is taken over."""
    rows, tokens = len(inputs["completion_mask"]), int(loss_mask_of(inputs).sum())
    clipped = rows if trainer.importance_sampling_level == "sequence" else tokens
    sampled = rows if trainer.vllm_importance_sampling_mode.startswith("sequence") else tokens
    return {
        **dict.fromkeys(["kl", "entropy", *_LOGP_DIFFERENCES], tokens),
        **dict.fromkeys([*_CLIP_MEANS, *_CLIP_EXTREMES], clipped),
        **dict.fromkeys(_SAMPLING_RATIOS, sampled),
    }


def _sizes_in_rloo(inputs: Mapping[str, Tensor]) -> Sizes:
    return {"entropy": int(loss_mask_of(inputs).sum())}
