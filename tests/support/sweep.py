"""Runs `hf-autotp check` on every causal-LM type of the installed transformers, and writes the support table.

With model types as arguments, it tries only those and writes nothing.
"""

import sys
from collections import Counter
from pathlib import Path
from textwrap import shorten

import transformers
from sweep_configs import SETTINGS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_autotp.cli.check_parity import Outcome, check_parity
from hf_autotp.sharding.model_configs import ModelSource

TABLE = Path(__file__).parents[2] / "docs" / "support-table.md"
WELL_SPLIT, FEWEST_WELL_SPLIT = 0.75, 100

HEADER = """\
# Support table

`make sweep` writes this file. It runs [`hf-autotp check`](models.md#check-a-model) at TP 2 on the default config of
each causal-LM type in transformers {version}, completed where needed by `tests/support/sweep_configs.py`.

Of {total} types, **{equal} equal one process**, {well_split} of them with at most {limit:.0%} of the parameters on a
rank. {different} differ and {refused} are refused. {untried} are untried, because one process cannot train a shrunken
copy on token ids.

"Held" is the fullest rank's share of the shrunken copy. Towers, latents and position tables weigh more there than in
the real model. "SP" is sequence parallelism.

| Type | Result | Held | SP | Remarks |
|---|---|---|---|---|
"""


def row(model_type, verdict):
    if verdict.outcome is not Outcome.equal:
        return f"| {model_type} | {verdict.outcome} | | | {shorten(verdict.reason, 200).replace('|', '/')} |"
    remarks = "; ".join(verdict.remarks)
    return f"| {model_type} | equal | {verdict.held_part:.0%} | {'yes' * verdict.sequence_parallel} | {remarks} |"


def main(chosen):
    verdicts = {}
    for model_type in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        verdicts[model_type] = check_parity(ModelSource(model_type, settings=SETTINGS.get(model_type, {})), 2)
        print(row(model_type, verdicts[model_type]), flush=True)
    counts = Counter(dict.fromkeys(Outcome, 0))
    counts.update(verdict.outcome for verdict in verdicts.values())
    if not chosen:
        well_split = sum(each.outcome is Outcome.equal and each.held_part <= WELL_SPLIT for each in verdicts.values())
        facts = {"version": transformers.__version__, "total": len(verdicts), "limit": WELL_SPLIT}
        header = HEADER.format(well_split=well_split, **facts, **counts)
        TABLE.write_text(header + "".join(f"{row(*each)}\n" for each in verdicts.items()))
        if well_split < FEWEST_WELL_SPLIT:
            sys.exit(f"Only {well_split} types are equal and well split.")
    if counts[Outcome.different]:
        sys.exit(f"{counts[Outcome.different]} types differ from one process.")


if __name__ == "__main__":
    main(sys.argv[1:])
