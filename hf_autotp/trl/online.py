"""What the trainers share that generate their own data: GRPO, RLOO and distillation.

TRL's code runs on all ranks and takes a replica for a process (`replicas.py`). The parts that call a script's tools and
reward functions run on one rank of each TP group (`leader.py`).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily
from hf_autotp.rng import draw_key, fork_rng
from hf_autotp.training.mixin import AutoTPMixin
from hf_autotp.training.state import with_engine
from hf_autotp.trl import _upstream
from hf_autotp.trl.building import asks_for_engine, building, refuse_pictures, refuse_unsupported
from hf_autotp.trl.leader import run_on_leader
from hf_autotp.trl.metrics import Sizes, TrlRunState, TrueMetrics, mode_of
from hf_autotp.trl.replicas import ReplicaAccelerator
from hf_autotp.trl.vllm import ShardedVLLMGeneration, refuse_colocation


class OnlineRunState(TrlRunState):
    weighs_its_own_loss = True

    def __init__(self, trainer: "Online", sizes_of: Callable[[Mapping[str, Any]], Sizes], module: str) -> None:
        super().__init__(trainer, sizes_of)
        self.module = module  # TRL's, with the trainer's code

    @contextmanager
    def building(self, args: Any, stand_ins: Mapping[str, Any]) -> Iterator[None]:
        """Surrounds TRL's constructor."""
        _upstream.check_online()
        refuse_unsupported(args)
        if args is not None and asks_for_engine(args):
            refuse_colocation(args)
        with building(self.module, args, {"VLLMGeneration": ShardedVLLMGeneration, **stand_ins}):
            yield
        if self.uses_engine and getattr(self.trainer, "tools", None):
            self._check_tools()
        if self.uses_engine and self.mesh.tp.rank > 0 and getattr(self.trainer, "environment_factories", None):
            self.trainer.environment_factories = dict.fromkeys(self.trainer.environment_factories, _LeadersEnvironment)
            self.trainer._environment_pool = defaultdict(list)

    def _check_tools(self) -> None:
        if self.job.zero_stage == 3 and self.mesh.dp.size > 1 and not self.trainer.use_vllm:
            raise RefusalError(
                "With tools, each replica generates its own number of turns, but under ZeRO-3 all must run the model "
                "together. Use ZeRO stage 1 or 2, or use_vllm."
            )


class _LeadersEnvironment:
    """Stands for an environment that the first rank of this TP group has."""

    def reset(self, /, **row: Any) -> None:
        pass


class Online(TrueMetrics):
    _autotp: OnlineRunState
    accelerator: ReplicaAccelerator

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self._autotp.uses_engine:
            ReplicaAccelerator.adopt(self.accelerator, self._autotp.stepper)

    @with_engine
    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        # The mixin would count the replicas into the accumulation, where this sampler counts them itself.
        return super(AutoTPMixin, self)._get_train_sampler(*args, **kwargs)

    @with_engine
    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        reduce = self.accelerator.reduce

        def reduce_for_the_loss(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            # All other sums are for metrics, which stay in their replica until the step ends.
            steers_entropy = tensor is getattr(self, "_entropy_window_stats", None)
            return reduce(tensor, *args, **kwargs) if steers_entropy else tensor

        with temporarily(self.accelerator, reduce=reduce_for_the_loss):
            return super().compute_loss(*args, **kwargs)

    @with_engine
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        # Each batch stands alone, as in one process, so the last ones may be short or padding.
        with temporarily(self.accelerator, is_alone=True):
            return super().prediction_step(*args, **kwargs)

    @with_engine
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        run = self._autotp
        with (
            _upstream.gathering_by(self.accelerator, run.module),
            fork_rng(run.mesh.device, draw_key(), run.mesh.dp.rank),  # the replicas may have come with one seed
            _logging_as_the_leader(self),
        ):
            return super()._generate_and_score_completions(inputs)

    @with_engine
    def _generate(self, prompts: list[Any]) -> Any:
        generate = super()._generate
        # With vLLM, only the weights' gathering needs the model.
        owner, name = (self.vllm_generation, "sync_weights") if self.use_vllm else (self, "_generate_single_turn")

        def lead(jointly: Callable[..., Any]) -> Any:
            with temporarily(owner, **{name: jointly}):
                return generate(prompts)

        return run_on_leader(self._autotp.mesh, "runs tools and rollout_func", lead, [getattr(owner, name)])

    @with_engine
    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        prompt_ids, images = super()._tokenize_prompts(prompts)
        if images is not None:
            refuse_pictures(self)
        return prompt_ids, images

    @with_engine
    def _get_image_inputs(self, *args: Any, **kwargs: Any) -> Any:
        refuse_pictures(self)  # which a tool has returned, or `rollout_func` has taken

    @with_engine
    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator.among_replicas():  # which agree on the turns of a vLLM server
            return super()._tool_call_loop(*args, **kwargs)


@contextmanager
def _logging_as_the_leader(trainer: Online) -> Iterator[None]:
    """Gives all ranks the figures that their leader logs in the block."""
    run, mode = trainer._autotp, mode_of(trainer)
    with run.measuring() if mode == "eval" else nullcontext():  # in training they span the replicas already
        yield
        metrics = trainer._metrics[mode]
        own = dict(metrics), trainer.state.num_input_tokens_seen
        leaders, trainer.state.num_input_tokens_seen = run_on_leader(run.mesh, "runs the environments", lambda: own)
        metrics.update(leaders)
        del metrics["num_tokens"]  # which is no mean
    trainer._metrics[mode]["num_tokens"] = [trainer.state.num_input_tokens_seen]


def loss_mask_of(inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns which of a micro-batch's tokens the model has generated: [rows, positions]."""
    return inputs["completion_mask"] * inputs.get("tool_mask", 1)
