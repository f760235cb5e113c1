"""Everything private that we rely on in TRL, checked on import as `hf_autotp._upstream` checks the rest."""

from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import MethodType, SimpleNamespace
from typing import Any

from hf_autotp._contract import Contract, check
from hf_autotp.overrides import temporarily, with_globals

VERSIONS = {"trl": ">=1.20,<2"}
ONLINE_VERSIONS = {"trl": ">=1.21,<2"}

_METRICS = {
    "self._metrics": "holds the figures of the next log",
    "self._total_train_tokens": "counts the tokens so far",
}
_PRECOMPUTING = {
    "_precompute_ref_logps(dataset, name, batch_size)": "would have every rank read a file that only the first has"
}
_FROZEN = {"prepare_deepspeed(model, accelerator)": "would give a frozen model to stock AutoTP"}
_REFERENCE = _FROZEN | {
    "SyncRefModelCallback(ref_model, accelerator)": "would update the first TP rank's shards alone",
    "add_fused_lm_head(model, ...)": "gives the models the forward that scores their tokens",
}
_HASHING = {"hash_module(module)": "would load the full reference model"}

REQUIRED: Contract = {
    "trl:DPOTrainer": _METRICS | _PRECOMPUTING,
    "trl:KTOTrainer": {
        **_METRICS,
        **_PRECOMPUTING,
        "_compute_kl_logps(model, batch)": "scores the mismatched completions",
        "_compute_loss(model, inputs, return_outputs)": "would estimate the KL term from one micro-batch",
        "_prepare_dataset(dataset, processing_class, args, dataset_name)": "would mismatch within a micro-batch",
        "self._is_vision_dataset": "tells whether the data has images",
    },
    "trl:RewardTrainer": _METRICS,
    "trl:SFTTrainer": _METRICS,
    "trl.trainer.dpo_trainer": _REFERENCE | _HASHING,
    "trl.trainer.kto_trainer": _REFERENCE | _HASHING,
    "trl.trainer.sft_trainer": {"add_fused_lm_head(model, ...)": "gives the model the forward that scores its tokens"},
    "trl.trainer.utils": {"maybe_gather_lm_head_ctx": "gathers a weight that a call of the head gathers itself"},
    "trl.trainer.utils:_ChunkedLogProbFunction": {
        "forward(ctx, hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, "
        "outputs, support_ids, score_ids)": "multiplies by the head's weight, and is replaced for a sharded head",
    },
    "datasets:Dataset": {"self._fingerprint": "names the cache of a reference's log-probabilities"},
}

_GENERATING = _METRICS | {
    "_generate(prompts)": "calls the tools, and so runs once for each TP group",
    "_generate_and_score_completions(inputs)": "gathers, and so must find the replicas",
    "_generate_single_turn(prompt_ids, images, ...)": "runs the model, and so needs all ranks of a TP group",
    "_get_image_inputs(images, input_ids)": "gives the model images, which are refused",
    "_get_train_sampler(dataset)": "repeats the prompts",
    "_tokenize_prompts(prompts)": "finds the images in the prompts",
}
_TOOLS = {
    "_tool_call_loop(prompts, ...)": "has the replicas agree on their turns",
    "self._environment_pool": "holds the environments",
}
_REWARDS = {
    "_calculate_rewards(inputs, ...)": "calls the reward functions, and so runs once for each TP group",
    "self._buffered_inputs": "holds the generation batch",
    "self._step": "counts the micro-batches so far",
}
_GATHERING = {"VLLMGeneration": "would send vLLM one rank's shards", "gather_object(object)": "would span all ranks"}

ONLINE: Contract = {
    "trl:GRPOTrainer": {
        **_GENERATING,
        **_TOOLS,
        **_REWARDS,
        "self._entropy_window_stats": "is summed over the replicas, to steer the entropy bonus",
        "self._last_world_entropy": "steers the entropy bonus",
    },
    "trl:RLOOTrainer": _GENERATING | _REWARDS,
    "trl:DistillationTrainer": {
        **_GENERATING,
        **_TOOLS,
        "_compute_loss(unwrapped_student, ...)": "hands the heads' weights to the divergence",
        "_get_last_hidden_state(unwrapped_model, input_ids, ...)": "runs a model without its head",
    },
    "trl.trainer.grpo_trainer": _REFERENCE | _GATHERING,
    "trl.trainer.rloo_trainer": _REFERENCE | _GATHERING,
    "trl.trainer.distillation_trainer": _FROZEN | _GATHERING,
    "trl.trainer.distillation_trainer:ChunkedDivergenceFunction": {
        "forward(ctx, student_hidden, student_weight, student_bias, teacher_hidden, teacher_weight, teacher_bias, "
        "beta, temperature, student_logit_scale, student_final_logit_softcapping, teacher_logit_scale, "
        "teacher_final_logit_softcapping, vocab_size)": "is replaced for sharded heads",
    },
    "trl.generation.vllm_generation": {
        "broadcast_object_list": "would span all ranks",
        "gather_object": "would send each prompt once for each rank",
        "select_adapter_sync(server_info, ...)": "would have TRL save an adapter's shards",
    },
    "trl.generation.vllm_generation:VLLMGeneration": {"_iter_model_params()": "yields the weights, merged"},
}

if find_spec("trl") is None:
    raise ImportError("hf_autotp.trl needs TRL. Run: pip install 'hf_autotp[trl]'")
check(VERSIONS, REQUIRED, user="hf_autotp.trl")


@cache
def check_online() -> None:
    """Checks what the trainers need that generate."""
    check(ONLINE_VERSIONS, ONLINE, user="A trainer of hf_autotp.trl that generates")


def replacing_in(module: str, **names: Any) -> AbstractContextManager[None]:
    """Has the code of one of TRL's trainer modules find `names` in place of its own, until the block ends."""
    return temporarily(import_module(f"trl.trainer.{module}"), **names)


def gathering_by(accelerator: Any, module: str) -> AbstractContextManager[None]:
    """Has one of TRL's trainer modules call the accelerator's gathers, where it has imported accelerate's own."""
    imported = {"gather", "gather_object"}.intersection(vars(import_module(f"trl.trainer.{module}")))
    return replacing_in(module, **{name: getattr(accelerator, name) for name in imported})


def diverging_by(kernel: Any) -> AbstractContextManager[None]:
    return replacing_in("distillation_trainer", ChunkedDivergenceFunction=SimpleNamespace(apply=kernel))


def with_kernel(fused_forward: Any, kernel: Any, gathering: Any) -> MethodType:
    """Returns a copy of the forward from `add_fused_lm_head` that calls `kernel` inside `gathering`.

    TRL stays as it is.
    """
    names = {"_ChunkedLogProbFunction": SimpleNamespace(apply=kernel), "maybe_gather_lm_head_ctx": gathering}
    return MethodType(with_globals(fused_forward.__func__, **names), fused_forward.__self__)


def fingerprint_of(dataset: Any) -> str:
    return dataset._fingerprint
