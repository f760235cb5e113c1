"""Runs a framework's own command line in its own environment: with hf_autotp on ranks, or without it in one process."""

import json
import os
import re
import shutil
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path

import picture_chats
import pytest
import transformers
import yaml
from background_saves import ASYNC
from cases import GLOBAL_BATCH, TOLERANCE, Run, assert_same_run, make_model
from commands import ROOT, output_of, start
from long_rows import KEPT, OFFLOADED
from processes import free_port
from python_docs import write_samples
from safetensors.torch import load_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = 41  # a tenth is held out, and the last step is short
SGD = {"learning_rate": 0.5, "max_grad_norm": 0.5, "weight_decay": 0.0, "logging_steps": 1, "save_steps": 2}
KEEPS_GLOBAL_BATCH = {"autotp_keep_global_batch": True}
NOT_REENTRANT = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}


def prepare(folder, chats=CHATS):
    """Makes `folder` a checkout for the examples' commands, with their data, that as plain texts, and a tiny model."""
    shutil.copytree(ROOT / "examples/frameworks", folder / "examples/frameworks")
    write_samples(data := folder / "out/chat")
    lines = (data / "chats.jsonl").read_text().splitlines(keepends=True)[:chats]
    (data / "chats.jsonl").write_text("".join(lines))
    texts = (" ".join(turn["content"] for turn in json.loads(line)["messages"]) for line in lines)
    (data / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder / "tiny")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128, "head_dim": 8}
    make_model(**sizes, pad_token_id=None).save_pretrained(folder / "tiny")
    return folder


@dataclass
class Outcome:
    output: str
    folder: Path
    notes: list  # of each rank

    @property
    def checkpoints(self):
        return sorted(self.folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))

    @property
    def state(self):
        return json.loads((self.checkpoints[-1] / "trainer_state.json").read_text())

    @property
    def logs(self):
        """Without the repeated evaluation with which axolotl starts a resumed run."""
        return list({(entry["step"], "eval_loss" in entry): entry for entry in self.state["log_history"]}.values())

    def series(self, key):
        return [entry[key] for entry in self.logs if key in entry]

    def noted(self, kind):
        return [[value for each, value in notes if each == kind] for notes in self.notes]


class Framework:
    """A subclass gives the names of the environment and of the settings, and the command."""

    name: str
    tp_size: str
    micro_batch = "per_device_train_batch_size"
    stock_environment = None  # if it is not the same
    alone: dict  # the settings that one process has in place of the example's
    tiny: dict  # the settings that replace the example's
    tuned_path = "sequence parallelism is on, the chunked loss is on, fused ops: norms, RoPE, gated MLPs"
    saves_final_model = True
    keeps_global_batch = False  # whether the ranks get the accumulation that they would have without TP
    in_one_piece = True  # how one process takes a global batch. Otherwise it has the ranks' micro-batches.

    def __init__(self, folder):
        self.folder = prepare(folder)
        self.example = yaml.safe_load((folder / f"examples/frameworks/{self.name}.yaml").read_text())

    def command(self, file, ranks):
        """`ranks` is None for the framework alone."""
        raise NotImplementedError

    def add_pictures(self, in_parts=False):
        """Adds them to the chats, and stores the model `seeing`."""
        picture_chats.store_model(self.folder / "seeing", self.folder / "tiny")
        picture_chats.add_pictures(self.folder / "out/chat/chats.jsonl", in_parts)

    def train(self, label, settings, tp=None, dp=1, succeeds=True):
        """Trains the tiny model, without `tp` in one process."""
        micro_batch = GLOBAL_BATCH if tp is None and self.in_one_piece else settings.get(self.micro_batch, 2)
        sharers = dp * tp if tp and self.keeps_global_batch else dp
        batching = {
            self.micro_batch: micro_batch,
            "gradient_accumulation_steps": GLOBAL_BATCH // (micro_batch * sharers),
        }
        settings = self.example | self.tiny | {self.tp_size: tp} | settings | batching
        if tp is None:
            settings |= self.alone | dict.fromkeys(["deepspeed", *OFFLOADED, *KEPT, *ASYNC, *KEEPS_GLOBAL_BATCH])
        return self.run(label, settings, None if tp is None else tp * dp, succeeds)

    def run(self, label, settings, ranks, succeeds=True):
        file = self.folder / f"{label}.yaml"
        settings = {name: value for name, value in settings.items() if value is not None} | {"output_dir": label}
        file.write_text(yaml.safe_dump(settings))
        environment = (ranks is None and self.stock_environment) or self.name
        return self.call(label, self.command(file, ranks), environment, succeeds)

    def call(self, label, command, environment=None, succeeds=True):
        programs, probe = ROOT / ".venvs" / (environment or self.name) / "bin", self.folder / f"{label}-notes"
        assert programs.exists(), "`make test-frameworks` builds the environments"
        probe.mkdir()
        variables = {
            "PATH": os.pathsep.join([str(programs), os.environ["PATH"]]),
            "PYTHONPATH": ROOT / "tests/frameworks/startup",
            "PROBE_FOLDER": probe,
            "HF_DATASETS_CACHE": self.folder / "cache",
            "MODELSCOPE_CACHE": self.folder / "cache",
            "AXOLOTL_DO_NOT_TRACK": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        output = output_of(start(["env", "--chdir", self.folder, *command], **variables), succeeds)
        (self.folder / f"{label}.log").write_text(output)
        notes = [list(map(json.loads, each.read_text().splitlines())) for each in sorted(probe.iterdir())]
        return Outcome(output, self.folder / label, notes)

    def assert_equals_one_process(self, settings, tp, dp=1, also=()):
        """`also` names further logged figures that must agree."""
        reference, run = self.train("one", settings), self.train("ranks", settings, tp, dp)
        self.assert_same(run, reference, also)
        assert f"TP {tp} x DP {dp}" in run.output
        assert self.tuned_path in run.output
        assert "The script has a loss of its own" not in run.output
        assert run.noted("loaded") == [[[]]] * (tp * dp)
        return run, reference

    def assert_same(self, run, reference, also=()):
        """The weights' updates count from the first checkpoint, since a new adapter's start is not saved."""
        assert [each.name for each in run.checkpoints[-1:]] == [reference.checkpoints[-1].name]
        for key in ("global_step", "max_steps"):
            assert run.state[key] == reference.state[key], key
        for key in also:
            assert reference.series(key), key
            assert run.series(key) == pytest.approx(reference.series(key), rel=TOLERANCE), key
        ours, theirs = (
            Run(each.logs, 0, each.folder if self.saves_final_model else each.checkpoints[-1])
            for each in (run, reference)
        )
        (first,) = reference.checkpoints[0].glob("*model.safetensors")
        assert_same_run([ours], theirs, load_file(first))

    def assert_resumes_on_another_layout(self, settings, also=()):
        first, reference = self.assert_equals_one_process(settings, tp=2, dp=2, also=also)
        resuming = settings | {"resume_from_checkpoint": str(first.checkpoints[0])}
        resumed = self.train("resumed", resuming, tp=2)
        assert "resuming from" in resumed.output
        assert first.checkpoints[0].name not in [each.name for each in resumed.checkpoints]
        self.assert_same(resumed, reference, also)
        return first

    def assert_reads_only_shards(self, run, reference, tp):
        """All that a rank reads is its share of the model, and the norms and biases that it holds whole."""
        weights = load_file(self.folder / "tiny/model.safetensors")
        share = sum(each.numel() // (tp if each.ndim == 2 else 1) for each in weights.values())
        assert reference.noted("device map") != [["None"]]
        assert run.noted("device map") == [["None"]] * len(run.notes)
        for reads in run.noted("read"):
            assert 0.99 * share < sum(reads) <= share

    def assert_offloads_and_keeps_attention(self, settings):
        run, _ = self.assert_equals_one_process(settings, tp=2)
        assert all(run.noted("offloaded"))
        assert all(run.noted("attention recalled"))

    def assert_saves_in_the_background(self, settings):
        run = self.assert_resumes_on_another_layout(settings)
        assert all(run.noted("written in the background"))
        return run

    def assert_merged(self, folder):
        """The framework's own merge, with the plug-in still in its settings, has changed just the adapted layers."""
        base, merged = (load_file(each / "model.safetensors") for each in (self.folder / "tiny", folder))
        changed = {name for name, weight in base.items() if not weight.equal(merged[name])}
        assert changed == {name for name in base if name.endswith("proj.weight")}

    def assert_has_settings(self, table, module):
        """A misspelt name in a table would refuse nothing."""
        script = f"import {module} as module; print(module.__file__)"
        folder = Path(self.call("where", ["python", "-c", script]).output.splitlines()[-1]).parent
        source = "".join(file.read_text() for file in folder.rglob("*.py"))
        declared = re.findall(r"^    (\w+): |^ +self\.(\w+) = ", source, re.MULTILINE)
        known = {*chain(*declared), *(field.name for field in fields(transformers.Seq2SeqTrainingArguments))}
        assert set(" ".join([*table.refused, *table.limited, *table.switched_off]).split()) <= known

    def assert_refused(self, settings, *phrases):
        output = self.train("refused", settings, tp=2, succeeds=False).output
        for phrase in phrases:
            assert phrase in output, output
        assert "Loading weights" not in output

    def assert_example_learns(self):
        shutil.rmtree(self.folder / "examples"), shutil.rmtree(self.folder / "tiny")
        prepare(self.folder, chats=90)
        run = self.run("example", self.example, ranks=2)
        assert self.tuned_path in run.output
        first, *_, last = run.series("loss")
        assert last < 0.9 * first
        return run
