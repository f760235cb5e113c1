"""The surroundings in which TRL's constructors load and change a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hf_autotp.training.engine_setup import install_config, start_engine_job
from hf_autotp.weights.deferring import deferring


@contextmanager
def loading_shard_by_shard(args: Any) -> Iterator[None]:
    """TRL loads a named model, and DPO's reference, with its own options. Inside, no weight is read for that."""
    if args is None or (mesh := start_engine_job(args)) is None:
        yield
        return
    install_config(args, mesh)  # TRL asks the arguments for the ZeRO stage, and for the first rank
    with deferring():
        yield
