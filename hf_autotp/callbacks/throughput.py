"""Adds speed and memory to the training log."""

import resource
import time
from typing import Any

import torch
from deepspeed.module_inject.layers import VocabParallelEmbedding
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_autotp._upstream import shape_of
from hf_autotp.hardware import known_tflops
from hf_autotp.mesh import Mesh, engine_mesh
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.parallel.experts import Load, ShardedExperts
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.sharding.model_configs import experts_per_token
from hf_autotp.weights.gathering import full_shape_of


class ThroughputCallback(TrainerCallback):
    """Logs `tokens_per_second_per_gpu`, `mfu` and `peak_memory_gib` with each training loss.

    Tokens include padding, and time leaves out evaluation and saving. MFU counts 6 operations for each token and
    each matrix weight that it meets, so only a mixture's routed experts, plus causal attention, and no recomputation.
    Memory is the logging rank's. With dealt experts it adds `expert_imbalance`: the routed rows of each layer's fullest
    rank over those of the mean one, from 1 up to the TP size.

    Args:
        peak_flops: The device's peak operations a second. Without it, `mfu` is logged only on GPUs that we know.
    """

    def __init__(self, peak_flops: float | None = None) -> None:
        self.peak_flops = peak_flops
        self._mesh: Mesh | None = None
        self._hook: Any = None
        self._loads: list[Load] = []
        self._weights, self._attention_width = 0.0, 0
        self._tokens = self._flops = self._seconds = self._clock = 0.0
        self._unlogged: dict[str, float] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        self._mesh = engine_mesh(args.ddp_timeout)
        self._weights = _matrix_weights(model, self._mesh)
        config = getattr(model, "config", None)
        self._attention_width = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        self.on_train_end(args, state, control)  # in case an earlier run ended with an error
        self._hook = model.register_forward_pre_hook(self._count, with_kwargs=True)
        self._tokens = self._flops = self._seconds = 0.0
        self._loads = [each.load for each in model.modules() if isinstance(each, ShardedExperts) and each.load]
        self._take_loads()
        self._restart_clock()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._hook is not None:
            self._hook.remove()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._seconds += time.perf_counter() - self._clock
        self._restart_clock()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Not in on_log, which a script may call on one rank alone.
        if control.should_log and self._seconds:
            self._unlogged = self._measure(args.device)
            self._tokens = self._flops = self._seconds = 0.0

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        if "loss" in logs:
            logs.update(self._unlogged)
            state.log_history[-1].update(self._unlogged)
            self._unlogged = {}

    def _restart_clock(self, *args: Any, **kwargs: Any) -> None:
        self._clock = time.perf_counter()

    on_evaluate = on_save = _restart_clock

    @torch.compiler.disable
    def _count(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.count_pass(model, args[0] if args else kwargs.get("input_ids"))

    def count_pass(self, model: nn.Module, ids: object) -> None:
        """Counts a training pass. A trainer that goes around the model's own forward calls this itself."""
        if model.training and torch.is_grad_enabled() and isinstance(ids, Tensor):
            self._tokens += ids.numel()
            self._flops += 6 * ids.numel() * (self._weights + self._attention_width * ids.size(-1))

    def _take_loads(self) -> tuple[float, float]:
        loads = [load.take() for load in self._loads]
        return sum(fullest for fullest, _ in loads), sum(mean for _, mean in loads)

    def _measure(self, device: torch.device) -> dict[str, float]:
        work = torch.tensor([self._tokens, self._flops, *self._take_loads()], device=device)
        if self._mesh is not None:
            self._mesh.barrier("measure throughput")
            work = all_reduce(work, self._mesh.dp) / (self._mesh.dp.size * self._mesh.tp.size)
        tokens_per_second, flops_per_second, fullest, mean = (work / self._seconds).tolist()
        figures = {"tokens_per_second_per_gpu": tokens_per_second, "peak_memory_gib": _peak_bytes(device) / 2**30}
        if peak := self.peak_flops or 1e12 * (known_tflops(device) or 0):
            figures["mfu"] = flops_per_second / peak
        if mean:
            figures["expert_imbalance"] = fullest / mean
        return figures


def _matrix_weights(model: PreTrainedModel, mesh: Mesh | None) -> float:
    """Counts the matrix weights that a token meets: a sharded one on each rank that is marked, and others once."""
    lookups = nn.Embedding, VocabParallelEmbedding  # a tied head still counts, as a module of its own
    is_first, counts = mesh is None or mesh.tp.rank == 0, {}
    for module in model.modules():
        for weight in () if isinstance(module, lookups) else module.parameters(recurse=False):
            if len(shape := shape_of(weight)) > 1 and getattr(weight, "tensor_model_parallel", is_first):
                counts[weight] = shape.numel() * _active_share(module, model)
    mine = sum(counts.values())
    return mine if mesh is None else sum(mesh.tp.all_gather(mine))


def _active_share(module: nn.Module, model: PreTrainedModel) -> float:
    """Returns the share of a module's weights that each token uses, which for fused experts is the routed ones'."""
    shardings = shardings_of(module)
    shapes = (full_shape_of(weight, shardings) for weight in module.parameters(recurse=False))
    experts = max((shape[0] for shape in shapes if len(shape) == 3), default=0)
    if not experts or "Expert" not in getattr(module, "original_class", type(module)).__name__:
        return 1
    configs = (part.config.get_text_config() for part in model.modules() if isinstance(part, PreTrainedModel))
    chosen = filter(None, map(experts_per_token, configs))
    return min(1, next(chosen, experts) / experts)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
