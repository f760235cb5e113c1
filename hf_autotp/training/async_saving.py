"""Switches a trainer to saving in the background, unless its script's code needs each checkpoint at once."""

import dis
import inspect

from transformers import TrainerCallback

from hf_autotp.training.state import MeshTrainer

_WRITING_METHODS = {"_save_checkpoint", "_save_optimizer_and_scheduler", "save_model"}
# By the time of a late on_save, the first have moved on, and the others would act some steps too late.
_OF_THE_MOMENT = {"model", "optimizer", "lr_scheduler", "should_training_stop", "should_epoch_stop"}


def start_async_saving(trainer: MeshTrainer) -> None:
    """Carries out `autotp_async_save`. All ranks must call it, once the engine is ready."""
    run, args = trainer._autotp, trainer.args
    if getattr(args, "autotp_async_save", False):
        run.checkpointer.use_background(
            trainer.model_wrapped,
            saves_model=args.should_save,
            saves_shards=not args.save_only_model,
            activation_bytes=run.forecast.offloaded_bytes(),
            obstacle=_obstacle_in(trainer),
        )


def _obstacle_in(trainer: MeshTrainer) -> str | None:
    kinds = type(trainer).__mro__
    tested = {base for kind in kinds if kind.__module__.startswith("hf_autotp.") for base in kind.__mro__}
    for kind in kinds:
        if kind not in tested and (overridden := _WRITING_METHODS & vars(kind).keys()):
            return (
                f"{kind.__name__}.{min(overridden)} may need the files as soon as the inherited method returns. "
                "Move its work to a callback's on_save"
            )
    for callback in trainer.callback_handler.callbacks:
        if used := _OF_THE_MOMENT & _names_in_on_save(callback):
            return (
                f"{type(callback).__name__}.on_save uses {min(used)}, and would be called some steps after the save. "
                "Do that in on_step_end, if control.should_save is set"
            )
    return None


def _names_in_on_save(callback: TrainerCallback) -> set[str]:
    """Returns the variables and attributes that the method uses, and its strings if they may be keys of `**kwargs`."""
    on_save = inspect.unwrap(callback.on_save)
    if (code := getattr(on_save, "__code__", None)) is None or on_save.__module__.startswith("transformers."):
        return set()  # transformers' own callbacks only send the files somewhere
    names, strings = set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        operands = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        (strings if instruction.opcode in dis.hasconst else names).update(map(str, operands))
    return names | strings if inspect.getargs(code).varkw in names else names
