"""Sets the planner's predictions beside the GPU runs in measured.jsonl.

`held_out` marks the runs that set no constant for memory. `tokens_per_second` is there for those that had the GPU to
themselves, with a modelled link. `job` names the job in planner_runs.py whose layouts were compared.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from big_rank import model_class_of
from peft import LoraConfig, get_peft_model
from shapes import LORA, config_of
from standby import Figures
from wire import LINKS
from works import Run

from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.optimizers import optimizer_named
from hf_autotp.planner.search import Estimate, estimate, sizes_by_tp
from hf_autotp.planner.sizes import ShardSizes
from hf_autotp.planner.terms import GIB, Choice, LowPrecision, Method, Workload
from hf_autotp.sharding.capabilities import ALL_EXTRAS, Extra

Record = dict[str, Any]

MEASURED = [json.loads(line) for line in Path(__file__).with_name("measured.jsonl").read_text().splitlines()]


def record_of(run: Run, figures: Figures, **notes: object) -> Record:
    """Returns the line of measured.jsonl for one of our runs."""
    setup, switches = run.setup, dict(run.setup.switches)
    layout = setup.tp_size, run.ranks // setup.tp_size, setup.zero_stage or 1, run.micro_batch, run.accumulation
    replay = (switches.get(f"autotp_{name}", False) for name in ("offload_activations", "keep_attention"))
    settings = {
        "four_bit": run.four_bit,
        "fp8": setup.fp8 is not None,
        "splits_experts": not switches.get("autotp_deal_experts", True),
        "method": run.method,
        "generated": run.generated,
        "patches": run.patches,
        "optimizer": run.optimizer if run.optimizer != Run.optimizer else None,
        "link": run.link,
    }
    return {
        "model": run.model,
        "seq_len": run.length,
        "choice": asdict(Choice(*layout, run.checkpointing, setup.offload, *replay)),
        **({} if run.lora_dropout is None else {"lora_dropout": run.lora_dropout}),
        **{name: value for name, value in settings.items() if value},
        **{name: round(figures[name], 2) for name in ("peak_gib", "sent_gib")},
        **({} if run.link is None else {"tokens_per_second": round(figures["tokens_per_second"])}),
        **notes,
    }


def skeleton(model: str, lora_dropout: float | None) -> transformers.PreTrainedModel:
    config = config_of(model)
    with torch.device("meta"):
        base = model_class_of(config)._from_config(config)
        if lora_dropout is None:
            return base
        return get_peft_model(base, LoraConfig(**LORA | {"lora_dropout": lora_dropout}))


def in_planners_terms(record: Record) -> tuple[ShardSizes, Workload, Choice, Hardware]:
    model, choice = skeleton(record["model"], record.get("lora_dropout")), Choice(**record["choice"])
    low = LowPrecision(record.get("four_bit", False), record.get("fp8", False))
    method = Method()
    if "method" in record:
        frozen, generated = [skeleton(record["model"], None)], record.get("generated")
        method = Method(frozen, record["method"] == "DPO", holds_cache=generated is not None, completion_len=generated)
    rows, optimizer = choice.micro_batch * choice.accumulation * choice.dp_size, record.get("optimizer", Run.optimizer)
    workload = Workload(
        record["seq_len"], rows, method=method, optimizer=optimizer_named(optimizer), patches=record.get("patches", 0)
    )
    rate = LINKS[record.get("link", "NVLink")].rate / 1e9
    extras = ALL_EXTRAS - {Extra.EXPERT_PARALLEL} if "splits_experts" in record else ALL_EXTRAS
    (sizes,) = sizes_by_tp(model, [choice.tp_size], low=low, frozen=method.frozen, extras=extras)
    return sizes, workload, choice, Hardware(choice.tp_size * choice.dp_size, gpu_memory=80, interconnect=rate)


def predict(record: Record) -> Estimate:
    return estimate(*in_planners_terms(record))


def words_for(record: Record) -> Iterator[str]:
    yield record["model"]
    named = {"lora_dropout": "LoRA", "four_bit": "4 bits", "fp8": "FP8", "patches": "pictures"}
    yield from (word for key, word in named.items() if key in record)
    yield from (record[key] for key in ("method", "optimizer", "link") if key in record)


def comparison(record: Record) -> list[object]:
    predicted, measured, speed = predict(record), record["peak_gib"], record.get("tokens_per_second")
    peak = predicted.memory.total / GIB
    memory = measured, f"{peak:.2f}", f"{peak / measured - 1:+.1%}", "yes" if record["held_out"] else ""
    speed_error = "" if speed is None else f"{predicted.tokens_per_second / speed - 1:+.0%}"
    return [", ".join(words_for(record)), record["seq_len"], predicted.choice, *memory, speed_error]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Model | Tokens a row | Layout | Measured GiB | Predicted GiB | Error | Held out | Error in speed |")
    print("|---" * 8 + "|")
    for record in MEASURED:
        print("|", " | ".join(map(str, comparison(record))), "|")


if __name__ == "__main__":
    main()
