"""Refuses a number that no job or machine has, on which the planner would hang or overflow."""

from hf_autotp.errors import RefusalError

MOST_GPUS = 2**20
MOST = 2**30  # rows, tokens, GiB, GB/s or TFLOP/s
_LEAST = 1e-12


def require_count(name: str, value: object, most: int = MOST) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= most:
        raise RefusalError(f"{name} is {value!r:.40}. Give a whole number above 0, and at most {most:,}.")


def require_amount(name: str, value: object, unit: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not _LEAST <= value <= MOST:
        raise RefusalError(f"{name} is {value!r:.40}. Give a number above 0, and at most {MOST:,}, in {unit}.")
