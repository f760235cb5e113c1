"""Chats, preferences and a runner for TRL's trainers: ours on ranks, and TRL's own in one process."""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from cases import GLOBAL_BATCH, TOLERANCE, assert_same_run, finish, make_model
from datasets import Dataset
from emulated_fp8 import at_any_width
from models import VOCABULARY
from releases import OUR_TRL

SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
WORDS = [f"w{number}" for number in range(VOCABULARY - len(SPECIAL))]
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}<user> {{ message.content }} {% else %}<assistant> "
    "{% generation %}{{ message.content }} {{ eos_token }}{% endgeneration %} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
# On a GPU, kernels would come from the Hub, and one process would draw a new head there and not on the host.
ON_ANY_DEVICE = {"model_init_kwargs": {"use_kernels": False, "device_map": None}}
ROWS = 2 * GLOBAL_BATCH + 3  # the last step is short, so one replica gets a filler


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(SPECIAL + WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special)


def store(folder, name="llama", **options):
    """A model's folder, with its tokenizer."""
    make_model(name, **options).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def make_data(count=ROWS, seed=0, **roles):
    """A column of messages for each keyword, such as prompt="u". Few words are used, so that some are predicted."""
    draw = random.Random(seed)

    def messages(letters):
        texts = (" ".join(draw.choices(WORDS[::15], k=draw.randint(1, 7))) for _ in letters)
        return [{"role": {"u": "user", "a": "assistant"}[letter], "content": next(texts)} for letter in letters]

    return Dataset.from_list([{name: messages(letters) for name, letters in roles.items()} for _ in range(count)])


def chats(count=ROWS, seed=0):
    return make_data(count, seed, messages="uaua")


def completions(count=ROWS, seed=0):
    return make_data(count, seed, prompt="u", completion="a")


def preferences(count=ROWS, seed=0):
    return make_data(count, seed, prompt="u", chosen="a", rejected="a")


def unpaired(count=ROWS, seed=0):
    draw = random.Random(seed)
    return completions(count, seed).add_column("label", [draw.random() < 0.5 for _ in range(count)])


def prompts(count=ROWS, seed=0):
    return make_data(count, seed, prompt="u")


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


def routed(count=19, seed=0):
    return prompts(count, seed).add_column("teacher_id", ["second" if row % 4 else "first" for row in range(count)])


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


def make_trainer(job, model, folder, tp=None):
    """Ours if `tp` is given. Otherwise TRL's, which takes each global batch in one piece."""
    library = trl if tp is None else OUR_TRL
    arguments = {
        "per_device_train_batch_size": GLOBAL_BATCH,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.5,
        "max_grad_norm": 0.5,
        "bf16": False,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **job.arguments,
    }
    if tp is not None:
        rows = job.micro_batch * int(os.environ["WORLD_SIZE"]) // tp
        arguments.update(per_device_train_batch_size=job.micro_batch, gradient_accumulation_steps=GLOBAL_BATCH // rows)
        arguments.update({"autotp_size": tp, **job.engine})
    args = getattr(library, f"{job.method}Config")(str(folder), **arguments)
    options = {"model": model, "train_dataset": job.data(), "eval_dataset": job.data(job.held_out, seed=1)}
    options |= job.needs() | job.options()
    trainer = job.trainer(getattr(library, f"{job.method}Trainer"))(args=args, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(job, model, folder, tp=None, **train_options):
    return finish(make_trainer(job, model, folder, tp), folder, **train_options)


def assert_same_logs(runs, reference, figures=Job.figures, are_resumed=False):
    keys = {key for entry in reference.logs for key in entry}
    if are_resumed:
        keys.remove("train_loss")  # the mean of a run's own steps
    assert set(figures) <= keys
    for logs in zip(reference.logs, *(run.logs for run in runs), strict=True):
        if 0 < abs(logs[0].get("rewards/margins", 0)) < 1e-6:  # the policy is still its reference, and rounding decides
            for entry in logs:
                entry.pop("rewards/accuracies", None)
    for key in sorted(keys):
        # The last two go by micro-batches.
        if not key.endswith(("runtime", "per_second", "step_time", "flos", "epoch")):
            exactly = key.endswith("num_tokens")
            expected = pytest.approx(reference.series(key), rel=0 if exactly else TOLERANCE, abs=1e-5)
            assert [run.series(key) for run in runs] == [expected] * len(runs), key


def assert_equals_trl(ranks, job, folder):
    """Every logged figure, and each exported weight's update."""
    model = store(folder / "model", job.family)
    runs = ranks.run(train, job, model, folder / "ranks", ranks.tp)
    reference = train(job, model, folder / "one")
    assert_same_logs(runs, reference, job.figures)
    assert_same_run(runs, reference, make_trainer(job, model, folder / "start").model, zero_loss=job.zero_loss)
    return runs, reference


def assert_follows_trl_in_bf16(ranks, run_alone, job, folder):
    """Beside one process in fp32, from weights that bf16 can hold. `run_alone` calls a function in that process."""
    make_model(job.family).bfloat16().float().save_pretrained(model := str(folder / "model"))
    make_tokenizer().save_pretrained(model)
    job = job.having(learning_rate=0.05, **ON_ANY_DEVICE)
    if "num_iterations" in job.arguments:  # a second pass's ratios would enlarge the rounding of the step before it
        job = job.having(num_iterations=1)
    runs = ranks.run(train, replace(job, engine=job.engine | {"bf16": True}), model, folder / "ranks", ranks.tp)
    reference, rounding = run_alone(train, job, model, folder / "one"), 4 * torch.finfo(torch.bfloat16).eps
    assert {weight.dtype for weight in runs[0].weights.values()} == {torch.bfloat16}
    for run in runs:
        assert run.series("grad_norm") == pytest.approx(reference.series("grad_norm"), rel=rounding)
        # Some losses are differences of terms near 1.
        assert run.series("loss") == pytest.approx(reference.series("loss"), rel=rounding, abs=rounding / 4)


def sampled(job, model, folder, **train_options):
    """What each rank has drawn from the model, and what it has then trained on."""
    drawn, trained = [], []

    def watching(base):
        class Watching(base):
            def _generate_single_turn(self, *args):
                drawn.append(super()._generate_single_turn(*args))
                return drawn[-1]

            def compute_loss(self, model, inputs, *args, **kwargs):
                trained.append([inputs[name].tolist() for name in ("completion_ids", "advantages")])
                return super().compute_loss(model, inputs, *args, **kwargs)

        return Watching

    def drawing(completion_ids, **_):  # on one rank of each group
        return (torch.tensor(length(completion_ids)) + torch.rand(len(completion_ids))).tolist()

    job = replace(job, trainer=watching, needs=lambda: {"reward_funcs": drawing})
    job = replace(job, data=lambda count=3, seed=0: prompts(1).select([0] * count))
    trainer = make_trainer(job, model, folder, 2)
    transformers.set_seed(0)  # as a script may, on all ranks
    with at_any_width():
        trainer.train(**train_options)
    return drawn, trained


def assert_groups_agree_and_replicas_differ(tp2xdp2, job, folder):
    job = job.having(eval_on_start=True, activation_checkpointing=True, **ON_ANY_DEVICE)
    first, peer, second, seconds_peer = tp2xdp2.run(sampled, job, store(folder / "model"), folder)
    assert (first, second) == (peer, seconds_peer)
    assert len(first[0]) == 2 + 3 + 2  # an evaluation, the steps, and another
    assert all(ours != theirs for ours, theirs in zip(first[0], second[0], strict=True))  # of one prompt
    assert len(set(map(str, first[0]))) == len(first[0])
