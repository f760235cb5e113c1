"""Has the engine write its shards in a way that one rank's full disk cannot hang the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from hf_autotp import _upstream
from hf_autotp.checkpoint.store import Store
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily


class _Collector(TorchCheckpointEngine):
    def __init__(self) -> None:
        super().__init__()
        self.files: dict[Path, Any] = {}

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """The folders are made with the files."""

    def save(self, state_dict: Any, path: str) -> None:
        self.files[Path(path)] = state_dict


@contextmanager
def writing_afterwards(engine: Any, store: Store, mesh: Mesh) -> Iterator[None]:
    """What `engine.save_checkpoint` would write between its barriers is written when the block ends."""
    collector = _Collector()
    # DP replicas have the same weights. One copy on each disk lets every rank resume from its own.
    holders = [rank for rank in store.neighbours if rank % mesh.tp.size == mesh.tp.rank]
    with (
        temporarily(engine, checkpoint_engine=collector, save_non_zero_checkpoint=mesh.rank == holders[0]),
        _upstream.saving_shards_only(engine),
    ):
        yield
    for path, state in collector.files.items():
        store.write_pickle(state, path)
        if store.is_keeper:
            (path.parent.parent / "latest").write_text(path.parent.name)  # for DeepSpeed's own tools
