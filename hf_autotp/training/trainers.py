"""The drop-in trainers."""

import transformers

from hf_autotp.training.mixin import AutoTPMixin


class Trainer(AutoTPMixin):
    """`transformers.Trainer` that splits the model over `args.autotp_size` ranks. All ranks must call its methods."""


class Seq2SeqTrainer(AutoTPMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` with the same tensor parallelism, also while it generates."""
