"""Turns a scheduler's notice to any one rank into an exit on all of them, once a front has saved."""

import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

from hf_autotp.log import logger
from hf_autotp.mesh import Mesh

NOTICES = signal.SIGTERM, signal.SIGUSR1


class Preempted(SystemExit):
    """The exit of all ranks once the checkpoint is complete. Its `code` is 128 plus the signal's number."""


class SignalWatch:
    """Notes a signal in place of its handler, from `start` until `stop`."""

    def __init__(self) -> None:
        self.received = 0  # a signal's number
        self._earlier_handlers: dict[int, Any] = {}

    def start(self, signals: Iterable[int]) -> None:
        self.received = 0
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in signals:
                self._earlier_handlers.setdefault(number, signal.signal(number, self._note))

    def stop(self) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def received_by_any(self, mesh: Mesh) -> int:
        """Returns the number of a signal that some rank has received, or 0. All ranks must call it."""
        mesh.barrier("look for a pre-emption notice")
        return mesh.max(self.received)

    def end_run(self, number: int, step: int, is_first_rank: bool) -> NoReturn:
        if is_first_rank:
            logger.warning("hf_autotp: %s ended training. Step %d is saved.", signal.Signals(number).name, step)
        self.stop()
        raise Preempted(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
