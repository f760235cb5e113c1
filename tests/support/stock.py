"""What a user of stock AutoTP has to do to run on CPU at all."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import accelerate
from cases import make_trainer

from hf_autotp import _upstream


def on_loopback(rank):
    return {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}


def stock_config(tp, stage=1):
    automatic = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    return {
        **dict.fromkeys(automatic, "auto"),
        "zero_optimization": {"stage": stage},
        "tensor_parallel": {"autotp_size": tp},
    }


@contextmanager
def stock_stack():
    backend = "gloo", accelerate.DistributedType.MULTI_CPU
    on_gloo = patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend)
    with on_gloo, _upstream.without_shared_memory_op():
        yield


def train_on_stock(case, folder, config):
    with stock_stack():
        trainer = make_trainer(replace(case, arguments={**case.arguments, "deepspeed": config}), folder)
        trainer.train()
        trainer.save_model()
