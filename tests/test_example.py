"""examples/finetune.py, with a tiny model and a tokenizer made here."""

import re
from pydoc_data.topics import topics

import pandas as pd
import pytest
import transformers
from cases import make_model
from commands import ROOT, accelerate, output_of, start

from examples.text_files import read_documents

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
    assert read_documents(str(tmp_path / name))["text"] == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_one_document(encoding, tmp_path):
    (tmp_path / "notes.txt").write_text("\n".join(TEXTS), encoding=encoding, newline="\r\n")
    assert read_documents(str(tmp_path / "notes.txt"))["text"] == ["\n".join(TEXTS)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body\nhello\n", "no column 'text'.*--text_column"),
        ("a.csv", "text\nhello, world\n", "row 2 has more cells"),
        ("a.jsonl", '{"body": "hello"}\n', "needs one column 'text'.*--text_column"),
        ("a.jsonl", '{"text": ["hello"]}\n', "does not hold plain text"),
        ("a.jsonl", '{"text": "hello"}\n{"text": "cut sho', "line 2 is not one whole JSON object"),
        ("a.csv", "text\n", "a header but no rows"),
        ("a.txt", "", "missing or empty"),
        ("a.xlsx", "x", "must end in"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read_documents(str(tmp_path / name))


def test_the_example_trains_exports_and_generates(tmp_path):
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(topics.values(), 400)
    tokenizer.save_pretrained(tmp_path / "base")
    make_model("smol", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "base")
    flags = ["--autotp_size", "2", "--length", "33", "--max_steps", "20", "--learning_rate", "1e-2"]
    script = [ROOT / "examples/finetune.py", "--model", tmp_path / "base", "--output_dir", tmp_path / "out", *flags]

    output = output_of(start([*accelerate("--use_deepspeed", "--num_processes", 2), *script]))

    before, after = re.search(r"Held-out loss: ([\d.]+) -> (\d+\.\d+)", output).groups()
    assert float(after) < 0.9 * float(before)
    continuation = output_of(start(["python", ROOT / "examples/generate.py", tmp_path / "out", "--prompt", "A class"]))
    assert re.search(r"A class.{10}", continuation, re.DOTALL)
