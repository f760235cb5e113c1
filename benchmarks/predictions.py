"""Sets the planner's predictions beside the GPU runs in measured.jsonl.

`held_out` marks the runs that were not looked at while the memory model was made. `tokens_per_second` is there for
those that had the GPU to themselves, with a modelled NVLink. one_rank.py and big_rank.py took the figures.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from big_rank import model_class_of
from peft import LoraConfig, get_peft_model
from shapes import LORA, MODELS
from wire import NVLINK

from hf_autotp.planner.search import Estimate, estimate, sizes_by_tp
from hf_autotp.planner.terms import GIB, Choice, Hardware, LowPrecision, Method, Workload

MEASURED = [json.loads(line) for line in Path(__file__).with_name("measured.jsonl").read_text().splitlines()]


def predict(record: dict[str, Any]) -> Estimate:
    config, choice = transformers.AutoConfig.for_model(**MODELS[record["model"]]), Choice(**record["choice"])
    dropout = record.get("lora_dropout", LORA["lora_dropout"])
    with torch.device("meta"):
        model = model_class_of(config)._from_config(config)
        model = get_peft_model(model, LoraConfig(**LORA | {"lora_dropout": dropout})) if record["lora"] else model
    low = LowPrecision(record.get("four_bit", False), record.get("fp8", False))
    method = Method([model], pairs=record["method"] == "DPO") if "method" in record else Method()
    workload = Workload(record["seq_len"], choice.micro_batch * choice.accumulation * choice.dp_size, method=method)
    hardware = Hardware(choice.tp_size * choice.dp_size, gpu_memory=80, interconnect=NVLINK.rate / 1e9)
    (sizes,) = sizes_by_tp(model, [choice.tp_size], low=low, frozen=method.frozen)
    return estimate(sizes, workload, choice, hardware)


def comparison(record: dict[str, Any]) -> list[object]:
    predicted, measured, speed = predict(record), record["peak_gib"], record.get("tokens_per_second")
    words = {"lora": "LoRA", "four_bit": "4 bits", "fp8": "FP8", "method": record.get("method")}
    name = ", ".join([record["model"], *(word for key, word in words.items() if record.get(key))])
    peak = predicted.memory.total / GIB
    memory = measured, f"{peak:.2f}", f"{peak / measured - 1:+.1%}", "yes" if record["held_out"] else ""
    speed_error = "" if speed is None else f"{predicted.tokens_per_second / speed - 1:+.0%}"
    return [name, record["seq_len"], predicted.choice, *memory, speed_error]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Model | Tokens a row | Layout | Measured GiB | Predicted GiB | Error | Held out | Error in speed |")
    print("|---" * 8 + "|")
    for record in MEASURED:
        print("|", " | ".join(map(str, comparison(record))), "|")


if __name__ == "__main__":
    main()
