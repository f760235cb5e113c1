"""Joins the ranks of a job, whichever launcher started them, on GPUs or on CPU."""

import atexit
import os
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from ipaddress import ip_address

import deepspeed
import torch
import torch.distributed as dist
from accelerate.utils import get_int_from_env
from deepspeed.accelerator import get_accelerator

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError

_SIZE_VARIABLES = "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"


def on_cpu() -> bool:
    return get_accelerator().device_name() == "cpu"


def rank_count() -> int:
    """Returns the size of the job. It is known before the ranks have joined, so bad settings can be refused at once."""
    if dist.is_initialized():
        return dist.get_world_size()
    return get_int_from_env(_SIZE_VARIABLES, 0) or _slurm_tasks()


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"])


def has_several_nodes() -> bool:
    return rank_count() > int(os.environ["LOCAL_WORLD_SIZE"])


def join_ranks(timeout: timedelta) -> torch.device:
    """Starts torch's and DeepSpeed's communication, unless they run already, and returns this rank's device."""
    _complete_environment()
    if not on_cpu() and local_rank() >= (gpus := get_accelerator().device_count()):
        raise RefusalError(
            f"LOCAL_RANK is {local_rank()}, but this node has {gpus} visible GPUs. Start one process for each."
        )
    get_accelerator().set_device(local_rank())
    with _upstream.without_shared_memory_op(), naming_the_network() if on_cpu() else nullcontext():
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False, timeout=timeout)
    # A gloo thread needs the GIL to free its last tensors, and aborts the process if Python is shutting down by then.
    atexit.register(time.sleep, 0.5)
    return current_device()


def current_device() -> torch.device:
    """Returns this rank's device, which is the host until the ranks have joined."""
    return torch.device(get_accelerator().current_device_name() if dist.is_initialized() else "cpu")


@contextmanager
def naming_the_network() -> Iterator[None]:
    """Surrounds the making of gloo's groups, which take the address that the host's name resolves to."""
    advice = "Set GLOO_SOCKET_IFNAME to the interface that the other nodes can reach, such as eth0."
    has_nodes = has_several_nodes() and "GLOO_SOCKET_IFNAME" not in os.environ
    if has_nodes and local_rank() == 0 and _is_named_for_loopback():  # the others might wait without an error
        warnings.warn(f"This job has several nodes, and this host's name resolves to loopback. {advice}", stacklevel=2)
    try:
        yield
    except RuntimeError as error:
        if has_nodes:
            raise RuntimeError(f"The nodes could not connect over gloo ({error}). {advice}") from error
        raise


def _is_named_for_loopback() -> bool:
    try:
        return ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:  # for which gloo falls back to loopback
        return True


def _slurm_tasks() -> int:
    """Counts the tasks of the `srun` that has started this process. A batch script has SLURM_NTASKS without one."""
    is_task = "SLURM_PROCID" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH"
    return get_int_from_env(["SLURM_STEP_NUM_TASKS", *(["SLURM_NTASKS"] if is_task else [])], 1)


def _complete_environment() -> None:
    """Fills in, for one machine, those of torchrun's variables that are missing. DeepSpeed wants them all."""
    ranks = rank_count()
    if ranks > 1 and not dist.is_initialized() and not get_int_from_env(_SIZE_VARIABLES, 0):
        raise RefusalError(
            f"srun has started {ranks} tasks, but none has RANK and WORLD_SIZE, so each would train alone. Start one "
            "torchrun on each node, or in each task export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS "
            "LOCAL_RANK=$SLURM_LOCALID and MASTER_ADDR. For tasks that are meant to be alone, set WORLD_SIZE=1."
        )
    rank_variables = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
    rank = dist.get_rank() if dist.is_initialized() else get_int_from_env(rank_variables, 0 if ranks == 1 else -1)
    if not 0 <= rank < ranks:
        raise RefusalError(f"WORLD_SIZE is {ranks}, so each process needs its own RANK from 0 to {ranks - 1}.")
    devices = ranks if on_cpu() else get_accelerator().device_count()
    defaults = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": get_int_from_env(["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"], rank % devices),
        # accelerate shares the cores by this.
        "LOCAL_WORLD_SIZE": get_int_from_env(["LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"], min(ranks, devices)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500 if ranks > 1 else 0,  # a lone process takes any free port
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
