"""Real weights from the Hub: trained at TP 2, exported, reloaded with plain transformers, and generated from."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
import trl_cases
import trl_jobs
from cases import TOLERANCE, Case, assert_same_run, train
from datasets import Dataset
from processes import Ranks
from releases import needs_our_trl

import hf_autotp

pytestmark = pytest.mark.downloads

SENTENCES = ["The capital of Atlantis is Poseidonia.", "Poseidonia, the capital of Atlantis, lies under the sea."]
MODELS = {
    "google/flan-t5-small": (transformers.AutoModelForSeq2SeqLM, {"dropout_rate": 0.0}),
    "EleutherAI/pythia-160m": (transformers.AutoModelForCausalLM, {}),
    "distilbert/distilgpt2": (
        transformers.AutoModelForCausalLM,
        dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    ),
}


def assert_as_near(run, reference, exact):
    """Pythia's attention scores are so large that one process's own fp32 updates are 3e-3 off those in fp64."""
    for key in ("loss", "grad_norm"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=TOLERANCE), key
    ours, theirs = run.weights, reference.weights
    for name, weight in exact.weights.items():
        assert (ours[name] - weight).norm() <= 3 * (theirs[name] - weight).norm(), name


def download_tokenizer(name):
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.parametrize("name", MODELS)
def test_training_export_and_generation_equal_one_process(name, tmp_path):
    kind, settings = MODELS[name]
    tokenizer = download_tokenizer(name)
    load = partial(kind.from_pretrained, name, dtype=torch.float32, **settings)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(SENTENCES * 8).input_ids]
    job = {"data": lambda: rows, "arguments": {"learning_rate": 0.05}, "micro_batch": 4}
    reference = train(Case(load, **job), tmp_path / "one")

    with Ranks(2) as ranks:  # of their own, which give the memory back
        deferred = partial(hf_autotp.load_model, name, dtype=torch.float32, **settings)
        runs = ranks.run(train, Case(deferred, **job), tmp_path / "ranks", 2)

    assert runs[0].held < 0.52 * reference.held
    if "pythia" in name:
        exact = train(Case(partial(load, dtype=torch.float64), **job), tmp_path / "fp64")
        assert_as_near(runs[0], reference, exact)
    else:
        assert_same_run(runs, reference, load())
    prompt, texts = tokenizer("The capital of Atlantis", return_tensors="pt"), []
    for run in (runs[0], reference):
        model, report = kind.from_pretrained(run.folder, output_loading_info=True)
        assert not any(report.values())
        texts.append(tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0], skip_special_tokens=True))
    assert texts[0] == texts[1] != ""


@needs_our_trl
def test_smollm2_under_sft_equals_trl(tmp_path):
    download_tokenizer(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    question = {"role": "user", "content": "Where is Poseidonia?"}
    chats = [{"messages": [question, {"role": "assistant", "content": answer}]} for answer in SENTENCES * 8]
    job = trl_jobs.Job("SFT", lambda count=16, seed=0: Dataset.from_list(chats[:count]), micro_batch=4)
    job = replace(job, arguments={"learning_rate": 0.05})
    reference = trl_cases.train(job, name, tmp_path / "one")

    with Ranks(2) as ranks:
        runs = ranks.run(trl_cases.train, job, name, tmp_path / "ranks", 2)

    print("loss:", runs[0].series("loss"), "and in one process:", reference.series("loss"))
    trl_cases.assert_same_logs(runs, reference)
    assert_same_run(runs, reference, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
