"""Says what each of the optimizers that `optim` names keeps for a trained weight."""

import re
from typing import NamedTuple

_MOMENTS = {"AdEMAMix": 3, "AdamW": 2, "Adam": 2, "Lion": 1, "RMSprop": 1, "Adagrad": 1, "SGD": 0}
_QUANTIZED_BYTES = {8: 1 + 4 / 256, 4: 0.5 + 4 / 128}  # of a moment, with the scale of its block
_SLICED = re.compile(r"adamw?(_torch(_fused)?)?|(paged_)?adamw?_(bnb_)?(8|32)bit|sgd")


class Optimizer(NamedTuple):
    name: str
    state_bytes: float  # beside the master weight
    is_sliced: bool  # whether ZeRO-1 and ZeRO-2 step it as in `engine/sliced_zero.py`


ADAMW = Optimizer("AdamW", 8, is_sliced=True)


def optimizer_named(name: str) -> Optimizer:
    """Describes a value of `optim`, or a DeepSpeed config's `optimizer.type`. An unknown one counts as AdamW."""
    word = name.lower()
    if (kind := next((each for each in _MOMENTS if each.lower() in word), None)) is None:
        return ADAMW._replace(name=name, is_sliced=False)
    is_sliced = _SLICED.fullmatch(word) is not None
    for bits, size in _QUANTIZED_BYTES.items():
        if word.endswith(f"{bits}bit"):
            return Optimizer(f"{bits}-bit {kind}", _MOMENTS[kind] * size, is_sliced)
    return Optimizer(kind, 4 * _MOMENTS[kind], is_sliced)
