"""Runs `hf-autotp check` on each causal-LM and image-text type of transformers, and writes the support table.

With model types as arguments, it tries only those and writes nothing.
"""

import sys
from collections import Counter
from pathlib import Path
from textwrap import shorten

import transformers
from sweep_configs import SETTINGS
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from hf_autotp.cli.check_parity import Outcome, check_parity
from hf_autotp.sharding.model_configs import ModelSource

TABLE = Path(__file__).parents[2] / "docs" / "support-table.md"
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
FEWEST_TUNED = 140

HEADER = """\
# Support table

`make sweep` writes this file. It runs [`hf-autotp check`](models.md#check-a-model) at TP 2 on the default config of
each causal-LM and image-text type in transformers {version}, completed where needed by
`tests/support/sweep_configs.py`.

Of {total} types, **{equal} equal one process, and {tuned} of those have sequence parallelism and the chunked loss.**
{different} differ and {refused} are refused. {untried} are untried, because one process cannot train a shrunken copy on
our inputs.

"Weights" is the fullest rank's share of the shrunken copy, where 50% is ideal. Latents, projectors and position tables
weigh more there than in the real model. "Activations" is its share of the bytes that one process keeps for backward,
which fused ops take below 50%. "SP" is sequence parallelism, and "Loss" is the chunked loss. "With pictures" marks a
type that was trained on some.

| Type | Result | Weights | Activations | SP | Loss | Fused ops | Remarks |
|---|---|---|---|---|---|---|---|
"""


def in_cell(text, width):
    return shorten(text, width).replace("|", "/")


def row(model_type, verdict):
    if (log := verdict.log) is None:
        return f"| {model_type} | {verdict.outcome} | | | | | | {in_cell(verdict.reason, 200)} |"
    cells = [
        model_type,
        "equal, with pictures" if log.has_pictures else "equal",
        f"{verdict.held_part:.0%}",
        f"{verdict.kept_part:.0%}",
        "yes" if log.capabilities.sequence_parallel else "",
        "yes" if log.capabilities.chunked_loss else "",
        ", ".join(log.fused_ops),
        "; ".join(in_cell(remark, 200) for remark in log.remarks),
    ]
    return f"| {' | '.join(cells)} |"


def is_tuned(verdict):
    return (
        verdict.log is not None and verdict.log.capabilities.sequence_parallel and verdict.log.capabilities.chunked_loss
    )


def main(chosen):
    verdicts = {}
    for model_type in chosen or TYPES:
        verdicts[model_type] = check_parity(ModelSource(model_type, settings=SETTINGS.get(model_type, {})), 2)
        print(row(model_type, verdicts[model_type]), flush=True)
    counts = Counter(dict.fromkeys(Outcome, 0))
    counts.update(verdict.outcome for verdict in verdicts.values())
    if not chosen:
        tuned = sum(map(is_tuned, verdicts.values()))
        header = HEADER.format(version=transformers.__version__, total=len(verdicts), tuned=tuned, **counts)
        TABLE.write_text(header + "".join(f"{row(*each)}\n" for each in verdicts.items()))
        if tuned < FEWEST_TUNED:
            sys.exit(f"Only {tuned} types have sequence parallelism and the chunked loss.")
    if counts[Outcome.different]:
        sys.exit(f"{counts[Outcome.different]} types differ from one process.")


if __name__ == "__main__":
    main(sys.argv[1:])
