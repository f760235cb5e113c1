"""Keeps every rank's global random generators in one file. Training steps need none of it: their seeds are keyed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_autotp.checkpoint.manifest import RANDOM_STATE_NAME
from hf_autotp.data.loader import LoaderState
from hf_autotp.durable import save_pickle
from hf_autotp.mesh import Mesh
from hf_autotp.rng import RngStates, get_rng_states, set_rng_states

RankStates = dict[str, RngStates]


def gather_rng_states(loader_state: LoaderState, mesh: Mesh) -> list[list[RankStates]]:
    """Returns all ranks' states, by DP rank and then by TP rank. All ranks must call it."""
    mine = {
        "present": get_rng_states(mesh.device),
        "at_epoch_start": loader_state.at_epoch_start,
        "at_last_fetch": loader_state.at_last_fetch,
    }
    return mesh.dp.all_gather(mesh.tp.all_gather({moment: _without_arrays(states) for moment, states in mine.items()}))


def write_rng_states(states: list[list[RankStates]], folder: Path) -> None:
    save_pickle(states, folder / RANDOM_STATE_NAME)


def restore_rng_states(folder: Path, loader_state: LoaderState, mesh: Mesh) -> LoaderState:
    """Sets the generators, and gives `loader_state` its states. A rank that the old layout lacked takes another's."""
    replicas = torch.load(folder / RANDOM_STATE_NAME, weights_only=True)
    replica = replicas[mesh.dp.rank % len(replicas)]
    mine = replica[mesh.tp.rank % len(replica)]
    set_rng_states(mine["present"], mesh.device)
    return replace(loader_state, at_epoch_start=mine["at_epoch_start"], at_last_fetch=mine["at_last_fetch"])


def _without_arrays(value: Any) -> Any:
    """Turns the array in NumPy's state into a list, since `weights_only` would refuse it."""
    if isinstance(value, list | tuple):
        return type(value)(_without_arrays(item) for item in value)
    return value.tolist() if isinstance(value, np.ndarray) else value
