"""Runs a job with a process for each rank, on this machine's GPUs and their real links."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from multiprocessing import SimpleQueue, get_context

import torch
from standby import Figures
from torch.distributed.elastic.utils.distributed import get_free_port
from works import Run


def measure_on(gpus: Sequence[int], run: Run) -> Figures | str:
    """Returns the first rank's figures with the largest peak of any, or why there are none. `gpus` has each rank's."""
    results = get_context("spawn").SimpleQueue()
    try:
        torch.multiprocessing.spawn(_run_rank, (gpus, get_free_port(), run, results), nprocs=len(gpus))
    except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
        if torch.OutOfMemoryError.__name__ in str(error):
            return "out of memory"
        print(error, file=sys.stderr)
        return "failed"
    by_rank = dict(results.get() for _ in gpus)
    return by_rank[0] | {"peak_gib": max(figures["peak_gib"] for figures in by_rank.values())}


def _run_rank(rank: int, gpus: Sequence[int], port: int, run: Run, results: "SimpleQueue[object]") -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the tables go to stdout
    place = {"RANK": rank, "WORLD_SIZE": len(gpus), "LOCAL_RANK": gpus[rank], "LOCAL_WORLD_SIZE": len(gpus)}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if len(set(gpus)) < len(gpus):  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1", LOCAL_WORLD_SIZE="1")
    if torch.cuda.is_available():
        torch.cuda.set_device(gpus[rank])
    timing = import_module("timing")  # its libraries read the environment
    meter = timing.Meter(inspects=run.setup.is_ours)
    figures = timing.time_run(run, meter)
    results.put((rank, figures | {"sent_gib": meter.counter.sent / 2**30}))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
