"""The examples, with tiny models and a tokenizer made here."""

import json
import math
import re
from pydoc_data.topics import topics

import pandas as pd
import pytest
import transformers
from cases import make_model
from commands import ROOT, accelerate, example, export, needs_compiler, output_of, start

from examples.chat_files import read_conversations
from examples.python_docs import write_samples
from examples.text_files import ENCODING, read_documents

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
TEXTS = ['A comma, a "quote"; and\na second line', "NA", "007", "caf\u00e9 au lait"]
QUOTED = [text.replace('"', '""') for text in TEXTS]
TABLE = pd.DataFrame({"id": range(5), "text": [*TEXTS[:2], None, *TEXTS[2:]]})

WRITERS = {
    "plain.csv": lambda path: TABLE.to_csv(path, index=False),
    "excel [1].CSV": lambda path: TABLE.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "windows.csv": lambda path: TABLE.rename(columns={"text": " Text"}).to_csv(path, encoding="cp1252"),
    "unicode.tsv": lambda path: TABLE.to_csv(path, sep="\t", encoding="utf-16"),
    "titled.csv": lambda path: path.write_text("My notes\n\n" + TABLE.to_csv(index=False)),
    "spaced.csv": lambda path: path.write_text("id, text\n" + "".join(f'1, "{quoted}"\n' for quoted in QUOTED)),
    "plain.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "notepad.jsonl": lambda path: path.write_text(TABLE.to_json(orient="records", lines=True), encoding="utf-8-sig"),
    "plain.parquet": TABLE.to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_tables_give_their_texts(name, tmp_path):
    WRITERS[name](tmp_path / name)
    encoding = {"windows.csv": "cp1252", "unicode.tsv": "utf-16"}.get(name, ENCODING)
    assert read_documents(str(tmp_path / name), encoding=encoding)["text"] == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_one_document(encoding, tmp_path):
    (tmp_path / "notes.txt").write_text("\n".join(TEXTS), encoding=encoding, newline="\r\n")
    options = {} if encoding.startswith("utf-8") else {"encoding": encoding}
    assert read_documents(str(tmp_path / "notes.txt"), **options)["text"] == ["\n".join(TEXTS)]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_one_bad_byte_is_named_with_its_line(name, tmp_path):
    (tmp_path / name).write_bytes("text\ncaf\u00e9\n".encode() + b"caf\xe9\n")
    for read in (read_documents, lambda file: read_conversations(file, "messages")):
        with pytest.raises(ValueError, match=r"line 3 has the byte 0xe9.*--encoding"):
            read(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body\nhello\n", "no column 'text'.*--text_column"),
        ("a.csv", "text\nhello, world\n", "row 2 has more cells"),
        ("a.jsonl", '{"body": "hello"}\n', "needs one column 'text'.*--text_column"),
        ("a.jsonl", '{"text": ["hello"]}\n', "does not hold plain text"),
        ("a.jsonl", '{"text": "hello"}\n{"text": "cut sho', "line 2 is not one whole JSON object"),
        ("a.csv", 'text\none\n"two\nthree\nfour\n', "starts at line 3 has a quote that does not close"),
        ("a.csv", 'text\n"one\ntwo\n"three"\n', "starts at line 2 has a quote that does not close"),
        ("a.csv", "text\n", "a header but no rows"),
        ("a.txt", "", "missing or empty"),
        ("a.xlsx", "x", "must end in"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read_documents(str(tmp_path / name))


CHAT = [{"role": "user", "content": "Caf\u00e9?\u2028"}, {"role": "assistant", "content": "2024-01-02"}]
LINE = json.dumps({"id": 1, "messages": CHAT}, ensure_ascii=False)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_a_chat_file_gives_its_messages(encoding, newline, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{LINE}\n\n{LINE}", encoding=encoding, newline=newline)
    options = {} if encoding.startswith("utf-8") else {"encoding": encoding}
    assert read_conversations(str(tmp_path / "a.jsonl"), "messages", **options).to_list() == [{"messages": CHAT}] * 2


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ("", "needs at least 2 rows"),
        (LINE[:-9], "line 2.*is not one whole JSON object"),
        ('{"text": "hello"}', 'line 2.*"messages" must be a list of'),
        (LINE.replace("assistant", "Bot"), "line 2.*role 'Bot'"),
    ],
)
def test_a_chat_file_that_cannot_be_used_is_explained(second_line, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{LINE}\n{second_line}", encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        read_conversations(str(tmp_path / "a.jsonl"), "messages")


def save_base(folder, *description):
    tokenizer = transformers.GPT2Tokenizer(pad_token="<pad>").train_new_from_iterator(topics.values(), 400)
    tokenizer.chat_template = None if "gpt_neox" in description else CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    make_model(*description, vocab_size=len(tokenizer)).save_pretrained(folder)


def held_out_losses(output):
    return map(float, re.search(r"Held-out loss: ([\d.]+) -> (\d+\.\d+)", output).groups())


@pytest.mark.full
def test_the_example_trains_exports_and_generates(tmp_path):
    save_base(tmp_path / "base", "smol")
    flags = ["--autotp_size", "2", "--length", "33", "--max_steps", "20", "--learning_rate", "1e-2"]
    script = [ROOT / "examples/finetune.py", "--model", tmp_path / "base", "--output_dir", tmp_path / "out", *flags]

    output = output_of(start([*accelerate("--use_deepspeed", "--num_processes", 2), *script]))

    before, after = held_out_losses(output)
    assert after < 0.9 * before
    continuation = example("generate.py", tmp_path / "out", "--prompt", "A class", ranks=1)
    assert re.search(r"A class.{10}", continuation, re.DOTALL)


@pytest.mark.parametrize("base_flags", [[], ["--load_in_4bit"]], ids=["LoRA", "QLoRA"])
def test_the_lora_example_ends_in_a_chat_with_the_merged_model(base_flags, tmp_path):
    save_base(tmp_path / "base", "gpt_neox")
    flags = ["--autotp_size", "2", "--max_steps", "30", "--learning_rate", "2e-2", "--output_dir", tmp_path / "lora"]

    before, after = held_out_losses(example("lora.py", "--model", tmp_path / "base", *flags, *base_flags))

    assert after < 0.9 * before
    export("--merge", tmp_path / "lora", tmp_path / "merged")
    chat = example("chat.py", tmp_path / "merged", ranks=1, typed="What does abs do?\nAnd max?\n\n")
    assert len(re.findall(r"^> .{5}", chat, re.MULTILINE)) == 2


@pytest.mark.full
def test_the_chat_examples_tune_an_adapter_and_then_align_it(tmp_path):
    save_base(tmp_path / "base", "smol")
    write_samples(tmp_path)
    flags = ["--autotp_size", "2", "--max_steps", "20", "--bf16", "false", "--learning_rate"]
    sft = ["sft.py", "--model", tmp_path / "base", "--data", tmp_path / "chats.jsonl", *flags, "2e-2"]
    dpo = ["dpo.py", "--adapter", tmp_path / "sft", "--data", tmp_path / "preferences.jsonl", *flags]

    before, after = held_out_losses(example(*sft, "--output_dir", tmp_path / "sft"))
    assert after < 0.95 * before
    before, after = held_out_losses(example(*dpo, "1e-3", "--output_dir", tmp_path / "dpo"))
    assert before == pytest.approx(math.log(2), abs=1e-4)  # the tuned adapter is the reference
    assert after != before
    export("--merge", tmp_path / "dpo", tmp_path / "merged")


@pytest.mark.downloads
def test_grpo_raises_the_held_out_reward_of_a_real_model(tmp_path):
    sizes = "--max_completion_length", 4, "--per_device_train_batch_size", 32, "--per_device_eval_batch_size", 32
    flags = "--autotp_size", 2, "--bf16", "false", "--max_steps", 10, "--learning_rate", 1e-5, "--held_out_rows", 16
    output = example("grpo.py", *sizes, *flags, "--activation_checkpointing", "false", "--output_dir", tmp_path)
    before, after = map(float, re.search(r"Held-out reward: (\S+) -> (\S+)\. ", output).groups())
    assert after > before + 0.2


@needs_compiler
@pytest.mark.full
def test_the_hand_written_loop_trains_and_goes_on_from_its_checkpoint(tmp_path):
    save_base(tmp_path / "base", "t5", "Seq2SeqLM")
    config = json.loads((ROOT / "examples/configs/zero3-offload-own-loop.json").read_text())
    config["scheduler"]["params"]["warmup_max_lr"] = 1e-2  # its own would not move weights of this size in bf16
    flags = ["--model", tmp_path / "base", "--config", json.dumps(config), "--output_dir", tmp_path, "--rows", 50]

    first, second = (example("own_loop.py", *flags, "--epochs", epochs) for epochs in (1, 2))

    (untrained, trained), (resumed, last) = held_out_losses(first), held_out_losses(second)
    assert untrained > trained == resumed > last
    assert "at step 46" in second
    assert "is deprecated" not in second
    _, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
