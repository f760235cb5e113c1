"""Has a tiny model treat its rows as long ones."""

from contextlib import contextmanager
from math import prod
from unittest.mock import patch

from cases import train
from operations import Recorder
from overlapping import overlapping

from hf_autotp.parallel import offload
from hf_autotp.parallel.matmul import pieces

CHECKPOINTED = {"activation_checkpointing": True}
OFFLOADED, KEPT = {"autotp_offload_activations": True}, {"autotp_keep_attention": True}


@contextmanager
def as_long_rows(tokens=16, width=32):
    """A micro-batch of more `tokens` goes in pieces of about half as many."""
    with (
        overlapping(width=width),
        patch.object(pieces, "LARGEST_HELD", tokens * width),
        patch.object(offload, "CHUNK_BYTES", 2 * tokens * width),
    ):
        yield


def train_in_pieces(case, folder, tp, *sizes):
    with as_long_rows(*sizes):
        return train(case, folder, tp)


def whole_hidden_states(trainer, tokens):
    """Trains, and returns the shapes of the tensors that had as many features as the model for so many tokens."""
    with Recorder() as recorder:
        trainer.train()
    width = trainer.model.config.hidden_size
    return {shape for shape in recorder.stored if shape[-1:] == (width,) and prod(shape[:-1]) >= tokens}
