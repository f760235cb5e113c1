"""Says what each trainer adds to plain training, under TRL's defaults."""

from collections.abc import Sequence
from typing import Any

from hf_autotp.errors import RefusalError
from hf_autotp.planner.terms import Method

TRAINERS = {
    "trainer": Method(),
    "sft": Method(),
    "dpo": Method(pairs=True),
    "kto": Method(own_passes=1),  # over the mismatched rows of its KL term
    "reward": Method(pairs=True),
    "grpo": Method(holds_cache=True),
    "rloo": Method(holds_cache=True),
    "distillation": Method(holds_cache=True),
}
_WITH_A_REFERENCE = "dpo", "kto", "rloo"  # GRPO has none, since its beta is 0
_WITH_NO_OTHER_MODEL = "dpo", "kto"  # so one that is given is the reference


def trainer_named(name: str) -> str:
    """Returns the key in `TRAINERS` of a name such as DPO or GRPOTrainer."""
    key = str(name).strip().lower().removesuffix("trainer").removesuffix("seq2seq") or "trainer"
    if key not in TRAINERS:
        raise RefusalError(f"trainer is {name!r}. Give one of {', '.join(TRAINERS)}.")
    return key


def method_of(trainer: str, model: Any, frozen: Sequence[Any]) -> Method:
    """Returns a trainer's method for `model`, with the `frozen` models that the user names."""
    if trainer == "distillation" and not frozen:
        raise RefusalError("trainer is 'distillation', which needs a teacher. Name it with frozen (--frozen).")
    method = TRAINERS[trainer]._replace(frozen=list(frozen))
    if trainer not in _WITH_A_REFERENCE or (frozen and trainer in _WITH_NO_OTHER_MODEL):
        return method
    return with_own_reference(method, model)


def with_own_reference(method: Method, model: Any) -> Method:
    """Adds the reference that TRL makes: a copy of the model, or with LoRA the model itself without its adapters."""
    if hasattr(model, "peft_config"):
        return method._replace(own_passes=method.own_passes + 1)
    return method._replace(frozen=[model, *method.frozen])
