"""Runs one check on all ranks within a time limit, and reports its finding, or its failure with the cure."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import shorten
from typing import TypeVar

import torch.distributed as dist
from accelerate.utils import get_int_from_env

from hf_autotp.errors import RefusalError
from hf_autotp.log import logger

T = TypeVar("T")


class CheckError(Exception):
    """A check has failed and has said so. Those after it would depend on it."""


class Checks:
    def __init__(self, seconds: int) -> None:
        self.seconds = seconds
        self.hosts: dist.ProcessGroup | None = None  # of all ranks over gloo, once that works

    @contextmanager
    def running(self, name: str, cure: Callable[[], str]) -> Iterator[None]:
        """Surrounds a check. Each rank reports its own failure, since it may have no way to tell the others."""

        def give_up() -> None:
            _report_failure(name, f"No answer came in {self.seconds} s (--timeout). {cure()}")
            os._exit(1)  # a collective that hangs cannot be interrupted

        (watchdog := threading.Timer(self.seconds, give_up)).start()
        try:
            yield
        except RefusalError as error:
            _report_failure(name, str(error))
            raise CheckError from error
        except Exception as error:
            _report_failure(name, f"{shorten(f'{type(error).__name__}: {error}', 500)}\n  {cure()}")
            raise CheckError from error
        finally:
            watchdog.cancel()

    def gather(self, item: T) -> list[T]:
        """Returns every rank's item."""
        items = [item] * dist.get_world_size()
        dist.all_gather_object(items, item, group=self.hosts)
        return items

    def report(self, name: str, finding: str, is_warning: bool = False) -> None:
        if dist.get_rank() == 0:
            logger.info("%-8s%s: %s", "warning" if is_warning else "ok", name, finding)


def _report_failure(name: str, reason: str) -> None:
    rank = dist.get_rank() if dist.is_initialized() else get_int_from_env(["RANK"], 0)
    logger.error("FAILED  %s, on rank %d of %s: %s", name, rank, socket.gethostname(), reason)
