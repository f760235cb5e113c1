"""Holds activations on the host between the two passes, and copies them beside the GPU's work.

The streams wait for each other, and the host for neither. DeepSpeed's version leaves that to the allocator, which
cannot reuse a tensor's memory while the host runs ahead, as it does by many layers on a long row.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

CHUNK_BYTES = 2**26  # torch rounds pinned memory up to a power of two, and reuses it only for the same size


class Offloaded:
    """A tensor with a copy on the host. Its memory on the device is free from `release` until `prefetch`."""

    def __init__(self, tensor: Tensor) -> None:
        self._device, self._outline = tensor.device, torch.empty_like(tensor, device="meta")
        self._streams: Any = torch.get_device_module(tensor.device)
        self._tensor: Tensor | None = tensor.detach()
        self._copied: Any = None  # the event at the end of the copy that is under way
        sources = _chunks(self._tensor)
        self._chunks = [torch.empty_like(each, device="cpu", pin_memory=tensor.is_cuda) for each in sources]
        self._copy(self._chunks, sources)

    @staticmethod
    def suits(tensor: object) -> bool:
        """Tells whether something is a plain activation whose values lie side by side, in any order."""
        if type(tensor) is not Tensor or tensor.ndim < 2 or not tensor.numel():
            return False
        return _by_stride(tensor).is_contiguous()

    def release(self) -> None:
        self._wait()
        self._tensor = None

    def prefetch(self) -> Tensor:
        if self._tensor is None:
            self._tensor = torch.empty_like(self._outline, device=self._device)
            self._copy(_chunks(self._tensor), self._chunks)
        return self._tensor

    def take(self) -> Tensor:
        tensor = self.prefetch()
        self.release()
        return tensor

    def __del__(self) -> None:
        self._wait()  # or the memory of a prefetch that was never taken would be reused while it is being written

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        stream = _copying_stream(self._device)
        stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            self._streams.current_stream().wait_event(self._copied)
            self._copied = None


def _by_stride(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _chunks(tensor: Tensor) -> list[Tensor]:
    return list(_by_stride(tensor).view(-1).split(CHUNK_BYTES // tensor.itemsize))


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
