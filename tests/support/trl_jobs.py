"""A small job for each of TRL's trainers, with its data, its rewards or teacher, and its completions."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import peft
import trl
from cases import GLOBAL_BATCH, make_model
from models import VOCABULARY
from trl_data import SPECIAL, chats, preferences, prompts, unpaired


def lora(**settings):
    """B is not zero, or A would get no gradient."""
    defaults = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return lambda: {"peft_config": peft.LoraConfig(**defaults | settings)}


def lora_for(method):
    return lora(task_type="SEQ_CLS" if method == "Reward" else "CAUSAL_LM")


@dataclass(frozen=True)
class Job:
    """`engine` holds the arguments that only the ranks get."""

    method: str  # such as SFT
    data: Callable
    family: str = "llama"
    arguments: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    options: Callable = dict  # more for the trainer's constructor
    micro_batch: int = 2
    trainer: Callable = lambda base: base
    needs: Callable = dict  # the arguments of the constructor that the method cannot do without
    figures: tuple = ("entropy", "mean_token_accuracy", "num_tokens", "eval_entropy")  # some that it must log
    held_out: int = 5  # rows
    zero_loss: float = 1e-12

    def having(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)


def scripted_completion(prompt, number, step):
    """Some are cut off, and the others end."""
    draw = random.Random(f"{prompt} {number} {step}")
    return [*draw.choices(range(len(SPECIAL), VOCABULARY, 15), k=draw.randint(1, 9)), END][:COMPLETION_LENGTH]


def scripted(base):
    """A trainer whose completions depend on the prompt, its place in the batch and the step, and not on chance."""

    class Scripted(base):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            first = self.accelerator.process_index * len(prompt_ids)
            ids = [scripted_completion(each, first + i, self.state.global_step) for i, each in enumerate(prompt_ids)]
            return (ids, None, None) if isinstance(self, trl.GRPOTrainer) else ids

    return Scripted


def length(completion_ids, **_):
    return [len(ids) / 4 for ids in completion_ids]


def first_word(completion_ids, log_metric, **_):
    log_metric("first_word", sum(ids[0] for ids in completion_ids) / len(completion_ids))
    return [ids[0] % 7 / 7 for ids in completion_ids]


def rewards():
    return {"reward_funcs": [length, first_word]}


def teacher():
    """It is wider than its student, and of another family."""
    return {"teacher_model": make_model("qwen2", seed=5, hidden_size=96)}


def two_teachers():
    return {"teacher_model": {"first": make_model(seed=5), "second": make_model("qwen2", seed=6)}}


END, COMPLETION_LENGTH = SPECIAL.index("</s>"), 8
ONLINE = {"max_completion_length": COMPLETION_LENGTH, "temperature": 0.7}
# A prompt's completions fill the global batch, and so span the replicas.
RL = ONLINE | {"num_generations": GLOBAL_BATCH, "num_generations_eval": 2, "beta": 0.1}
RL_FIGURES = "reward", "reward_std", "first_word", "kl", "entropy", "num_tokens", "eval_reward", "eval_entropy"


def rl_prompts(count=3, seed=0):
    return prompts(count, seed)


# On-policy advantages add up to zero. One process weighs its last batch wrongly unless that size divides the prompts.
GRPO = Job(
    "GRPO", rl_prompts, arguments=RL, trainer=scripted, needs=rewards, figures=RL_FIGURES, held_out=4, zero_loss=1e-6
)
JOBS = {
    "SFT": Job("SFT", chats),
    "DPO": Job("DPO", preferences),
    "KTO": Job("KTO", unpaired, figures=("kl", "rewards/margins", "logits/chosen", "num_tokens", "eval_kl")).having(
        desirable_weight=4  # or the KL term would be negative, and count as 0
    ),
    "Reward": Job("Reward", preferences, figures=("min_reward", "accuracy", "num_tokens", "eval_margin")),
    "GRPO": GRPO,
    "RLOO": replace(GRPO, method="RLOO").having(num_iterations=2),  # in whose second the loss is not zero
    "Distillation": Job(
        "Distillation", prompts, arguments=ONLINE, trainer=scripted, needs=teacher, figures=("entropy", "eval_entropy")
    ),
}
