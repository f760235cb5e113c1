"""The surroundings in which TRL's constructors load and change a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from transformers import TrainingArguments

from hf_autotp.config.launcher import launcher_sources
from hf_autotp.errors import RefusalError
from hf_autotp.run.arguments import job_of, put_in_force
from hf_autotp.trl import _upstream
from hf_autotp.weights.deferring import deferring

_UNSUPPORTED = {
    "activation_offloading": "Use activation_checkpointing, or a larger autotp_size.",
    "cast_lm_head_to_fp32": "Leave it out: the head multiplies in the model's type, and the softmax is in fp32.",
    "use_transformers_continuous_batching": "Leave it out, or generate with use_vllm.",
}


@contextmanager
def loading_shard_by_shard(args: TrainingArguments | None) -> Iterator[None]:
    """Keeps TRL from reading any weight when it loads a named model, or a reference, with its own options."""
    if args is None or (job := job_of(args)) is None:
        yield
        return
    put_in_force(job, args)  # TRL asks the arguments for the ZeRO stage, and for the first rank
    with deferring():
        yield


@contextmanager
def building(module: str, args: TrainingArguments | None, stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """Surrounds the constructor in one of TRL's modules. If the run uses the engine, it finds `stand_ins` there."""
    with loading_shard_by_shard(args), _upstream.replacing_in(module, **(stand_ins if asks_for_engine(args) else {})):
        yield


def asks_for_engine(args: TrainingArguments | None) -> bool:
    # Without arguments, a launcher's config may yet ask for it.
    return bool(launcher_sources()) if args is None else job_of(args) is not None


def refuse_unsupported(args: TrainingArguments | None) -> None:
    """Refuses TRL's options that are not shown to equal one process."""
    for name, way_out in _UNSUPPORTED.items():
        if getattr(args, name, False) and asks_for_engine(args):
            raise RefusalError(f"{name} does not work with hf_autotp. {way_out}")


def refuse_pictures(trainer: object) -> NoReturn:
    raise RefusalError(
        f"The data has images, which {type(trainer).__name__} does not take under hf_autotp. Train on text, or import "
        "the trainer and its config from trl, and train with ZeRO alone."
    )
