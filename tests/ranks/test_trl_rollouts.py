"""Reward functions, tools and environments run once for each TP group, and a failure in them stops all ranks."""

from dataclasses import replace

import pytest
import tool_chats
import torch
import transformers
from cases import finish, rank, zero3
from datasets import Dataset
from scripts import assert_refused
from trl_cases import assert_equals_trl, assert_same_logs, assert_same_training, make_trainer, train
from trl_data import store
from trl_jobs import JOBS, length, scripted_completion

GRPO = JOBS["GRPO"].having(eval_strategy="no")
WITH_TOOLS = {"data": tool_chats.questions, "trainer": tool_chats.calling_tools, "figures": ("tools/call_frequency",)}


def plain_tool(calls):
    def double(number: int) -> int:
        """Doubles.

        Args:
            number: Any.
        """
        calls.append(number)
        return tool_chats.doubled(number)

    def reward(completion_ids, **_):
        calls.extend(completion_ids)
        return length(completion_ids)

    return {"tools": [double], "reward_funcs": reward}


def async_tool(calls):
    async def double(number: int) -> int:
        """Doubles.

        Args:
            number: Any.
        """
        calls.append(number)
        return tool_chats.doubled(number)

    async def reward(completion_ids, **_):
        calls.extend(completion_ids)
        return length(completion_ids)

    return {"tools": [double], "reward_funcs": reward}


def environment(calls):
    class Counter:
        def reset(self, **_):
            calls.append("reset")
            torch.rand(3)  # which the other ranks do not draw
            self.total = 0
            return " Count."

        def double(self, number: int) -> int:
            """Doubles.

            Args:
                number: Any.
            """
            calls.append(number)
            self.total += number
            return tool_chats.doubled(number)

        def get_reward(self):
            calls.append("reward")
            return self.total

    return {"environment_factory": Counter}


def environment_and_teacher(calls):
    return environment(calls) | {"teacher_model": tool_chats.make_byte_model(seed=5)}


def counted(job, script, model, folder, tp=None):
    calls = []
    return train(replace(job, needs=lambda: script(calls)), model, folder, tp), sorted(map(str, calls))


@pytest.mark.parametrize("script", [plain_tool, async_tool, environment, environment_and_teacher])
@pytest.mark.covering("environment")
def test_a_group_runs_them_once_and_equals_trl(tp2xdp2, script, tmp_path):
    is_distilled = script is environment_and_teacher
    job = replace(JOBS["Distillation"] if is_distilled else GRPO, **WITH_TOOLS)
    job = replace(job, data=lambda *_, **__: tool_chats.questions(16 if is_distilled else 2))
    job, model = job.having(max_completion_length=200, eval_strategy="no"), tool_chats.store(tmp_path / "model")
    runs, calls = zip(*tp2xdp2.run(counted, job, script, model, tmp_path / "ranks", 2), strict=True)
    reference, expected = counted(job, script, model, tmp_path / "one")

    assert calls[1] == calls[3] == []
    assert sorted(calls[0] + calls[2]) == expected
    assert reference.series("tools/failure_frequency") == [0.25] * 2
    assert_same_logs(runs, reference, job.figures)
    assert_same_training(job, runs, reference, tool_chats.make_byte_model())


@pytest.mark.full
def test_rollout_func_runs_once_for_each_group(tp2xdp2, tmp_path):
    def script(calls):
        def rollout(prompts, trainer):
            calls.extend(prompts)
            first = trainer.accelerator.process_index * len(prompts)
            ids = [scripted_completion(prompt, first + place, 0) for place, prompt in enumerate(prompts)]
            return {"prompt_ids": [[5, 6]] * len(ids), "completion_ids": ids, "logprobs": None, "mark": ids}

        return {"rollout_func": rollout, "reward_funcs": lambda mark, **_: length(mark)}

    model = store(tmp_path / "model")
    runs, calls = zip(*tp2xdp2.run(counted, GRPO, script, model, tmp_path / "ranks", 2), strict=True)
    reference, expected = counted(GRPO, script, model, tmp_path / "one")
    assert (calls[1], calls[3], sorted(calls[0] + calls[2])) == ([], [], expected)
    assert_same_logs(runs, reference, ("reward",))


@pytest.mark.full
def test_a_reward_function_loads_a_whole_judge_of_its_own_under_zero_3(tp2xdp2, tmp_path):
    folder = store(tmp_path / "judge", seed=5)

    def judged(completion_ids, **_):
        judge, options = transformers.AutoModelForCausalLM.from_pretrained(folder), {"synced_gpus": False}
        return [judge.generate(torch.tensor([ids]), max_new_tokens=2, **options)[0, -1] / 50 for ids in completion_ids]

    job = replace(GRPO, needs=lambda: {"reward_funcs": judged}, engine=zero3(), figures=("reward",))
    assert_equals_trl(tp2xdp2, job, tmp_path)


def error_of(job, model, folder):
    """As a result, so that no rank's end can be what stops another."""
    with pytest.raises((RuntimeError, KeyError)) as caught:
        train(job, model, folder, 2)
    return str(caught.value)


def test_a_reward_function_that_fails_on_one_replica_stops_all_ranks(tp2xdp2, tmp_path):
    def reward(completion_ids, **_):
        return {0: length(completion_ids)}[rank()]

    job = replace(GRPO, needs=lambda: {"reward_funcs": reward})
    first, peer, failed, its_peer = tp2xdp2.run(error_of, job, store(tmp_path / "model"), tmp_path)
    assert failed == "2"
    assert first == peer == its_peer == "Rank 2 failed with KeyError: 2"


def test_a_reward_function_that_runs_the_split_model_is_told_why_it_cannot(tp2, tmp_path):
    def script(model):
        def reward(completion_ids, **_):
            return [float(trainer.model(torch.tensor([ids])).logits.mean()) for ids in completion_ids]

        trainer = make_trainer(replace(GRPO, needs=lambda: {"reward_funcs": reward}), model, tmp_path, 2)
        with pytest.raises(RuntimeError, match="first rank alone runs the reward functions"):
            trainer.train()

    tp2.run(script, store(tmp_path / "model"))


def test_tools_under_zero_3_need_a_server(tp2xdp2, tmp_path):
    job = replace(GRPO, **WITH_TOOLS, needs=lambda: plain_tool([]), engine=zero3())
    assert_refused(
        tp2xdp2, "Use ZeRO stage 1 or 2, or use_vllm", make_trainer, job, tool_chats.store(tmp_path), tmp_path, 2
    )


def test_images_are_refused_on_all_ranks(tp2, tmp_path):
    def script(model):
        content = [{"type": "image", "image": "a picture"}, {"type": "text", "text": "w1"}]
        rows = Dataset.from_list([{"prompt": [{"role": "user", "content": content}]}] * 2)
        finish(make_trainer(replace(GRPO, data=lambda *_, **__: rows), model, tmp_path, 2), tmp_path)

    assert_refused(tp2, "The data has images", script, store(tmp_path / "model"))
