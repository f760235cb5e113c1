"""What a user of stock AutoTP has to do to run on CPU at all."""

from contextlib import contextmanager
from unittest.mock import patch

import accelerate

from hf_autotp import _upstream


def stock_config(tp, stage=1, **settings):
    automatic = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    return {
        **dict.fromkeys(automatic, "auto"),
        "zero_optimization": {"stage": stage, **settings},
        "tensor_parallel": {"autotp_size": tp},
    }


@contextmanager
def stock_stack():
    backend = "gloo", accelerate.DistributedType.MULTI_CPU
    with patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend):
        with _upstream.without_shared_memory_op():
            yield
