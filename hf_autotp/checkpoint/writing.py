"""Has the engine write its shards in a way that one rank's full disk cannot hang the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from torch import nn

from hf_autotp import _upstream
from hf_autotp.checkpoint.manifest import JobLayout
from hf_autotp.checkpoint.shards import MISSED_STEPS
from hf_autotp.checkpoint.snapshot import Snapshot
from hf_autotp.checkpoint.store import Store
from hf_autotp.engine.sharded_model import updater_of
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.sharding.peft import adapter_configs


class _Collector(TorchCheckpointEngine):
    def __init__(self) -> None:
        super().__init__()
        self.files: dict[Path, Any] = {}

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """Does nothing, since the folders are made with the files."""

    def save(self, state_dict: Any, path: str) -> None:
        self.files[Path(path)] = state_dict


@contextmanager
def writing_afterwards(engine: DeepSpeedEngine, store: Store, mesh: Mesh, snapshot: Snapshot | None) -> Iterator[None]:
    """Lets `engine.save_checkpoint` run as DeepSpeed's, without an adapter's frozen base, and then writes its files.

    What it would write between its barriers is written when the block ends, or put into the snapshot if there is one.
    """
    collector, updater = _Collector(), updater_of(engine)
    # DP replicas have the same weights. One copy on each disk lets every rank resume from its own.
    holders = [rank for rank in store.neighbours if mesh.tp_rank_of(rank) == mesh.tp.rank]
    writes_weights = mesh.rank == holders[0] or engine.zero_optimization_stage() == 3
    has_adapters = bool(adapter_configs(engine.module))
    save = partial(DeepSpeedEngine.save_checkpoint, engine, exclude_frozen_parameters=has_adapters)
    with (
        temporarily(engine, checkpoint_engine=collector, save_non_zero_checkpoint=writes_weights, save_checkpoint=save),
        _upstream.saving_shards_only(engine),
        updater.watch.paused(),
    ):
        yield
    for path, state in collector.files.items():
        if "module" in state:
            _mend_tied_weights(state, engine.module, drops_frozen=has_adapters)
            state[MISSED_STEPS] = updater.missed_by_name()
        if snapshot is not None and snapshot.takes(path):
            snapshot.put_pickle(state, path)
        else:
            store.write_pickle(state, path)
        if store.is_leader:
            path.parent.mkdir(parents=True, exist_ok=True)
            (path.parent.parent / "latest").write_text(path.parent.name)  # for DeepSpeed's own tools


def job_layout(engine: DeepSpeedEngine, mesh: Mesh) -> JobLayout:
    return JobLayout(
        tp_size=mesh.tp.size,
        dp_size=mesh.dp.size,
        zero_stage=engine.zero_optimization_stage(),
        dtype=str(engine.get_data_types()[0]).removeprefix("torch."),
        optimizer=type(engine.optimizer.optimizer).__name__,
    )


def _mend_tied_weights(state: dict[str, Any], model: nn.Module, drops_frozen: bool) -> None:
    """Corrects the entries of tied weights.

    DeepSpeed lists their second names on the first rank alone, and keeps a frozen one under those.
    """
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name != first_names[parameter]:
            state["shared_params"][name] = first_names[parameter]
            if drops_frozen and not parameter.requires_grad:
                state["module"].pop(name, None)
