"""Drives the engine's backward pass and step. At a small micro-batch the host bounds the speed, so it is spared."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor


class Stepper:
    def __init__(self) -> None:
        self._holding: ExitStack | None = None

    def backward(self, engine: Any, loss: Tensor, is_last: bool, **options: Any) -> None:
        """Accumulate the gradient of one micro-batch, and step after the last."""
        if self._holding is None and not is_last and _can_hold_gradients(engine):
            self._holding = ExitStack()
            self._holding.enter_context(engine.coalesce_grad_reduction())
        engine.set_gradient_accumulation_boundary(is_last)
        # With one device a process, autograd's device thread adds only the cost of handing work over.
        with torch.autograd.set_multithreading_enabled(False):
            engine.backward(loss, **options)
        if not is_last:
            return
        if self._holding is not None:
            self._holding.close()
            self._holding = None
            engine.set_gradient_accumulation_boundary(True)  # closing has put back the flag from before
        engine.step()


def _can_hold_gradients(engine: Any) -> bool:
    """Whether ZeRO-2 may reduce once a step instead of once a micro-batch.

    That saves traffic and much of the host's work. It holds whole gradients, which at DP 2 is one partition more;
    `overlap_comm` asks for the reductions during backward, and so declines it.
    """
    model_dtype, accumulation_dtype = engine.get_data_types()
    return (
        engine.zero_optimization_stage() == 2
        and engine.dp_world_size <= 2
        and not engine.zero_cpu_offload()
        and not engine.zero_overlap_comm()
        and model_dtype == accumulation_dtype
    )
