"""Holds a checkpoint's large files in host memory, byte for byte, to be written while training goes on."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from operator import itemgetter
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp.durable import FileRecord, RecordingWriter, storages_in, without_crcs
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.offload import CHUNK_BYTES
from hf_autotp.progress import showing_progress

_ALIGNMENT = 256  # bytes


class Snapshot:
    """Files in buffers that each save uses again. Beside a GPU the buffers are pinned."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._folder: Path | None = None  # while it is being filled
        self._chunks: list[Tensor] = []
        self._used = 0  # bytes of them
        self._files = defaultdict[Path, list[tuple[int, bytes | range]]](list)  # by offset; a range is in the buffers

    def reserve(self, size: int) -> str | None:
        """Makes the buffers for `size` bytes, or returns why it cannot. Pinning takes far longer than filling."""
        try:
            with showing_progress("Reserving buffers for checkpoints", size) as advance:
                for start in range(0, size, CHUNK_BYTES):
                    self._add_chunk()
                    advance(min(CHUNK_BYTES, size - start))
        except RuntimeError as error:
            return f"its buffers could not be made ({str(error).splitlines()[0]}). Give the job more host memory"
        return None

    def release(self) -> None:
        self._clear()
        self._shrink()

    @contextmanager
    def filling(self, folder: Path) -> Iterator[None]:
        """Surrounds the calls of `put` for a folder's files. Afterwards, training may change the originals."""
        self._clear()
        with temporarily(self, _folder=folder):
            yield
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        self._shrink()

    def takes(self, path: Path) -> bool:
        return self._folder is not None and path.is_relative_to(self._folder)

    def put(self, path: Path, offset: int, values: Tensor) -> None:
        """Starts to copy a file's bytes from the device or the host."""
        span, pieces, done = range(self._used, self._used + len(values)), self._files[path], 0
        self._used += ceil(len(values) / _ALIGNMENT) * _ALIGNMENT
        while len(self._chunks) * CHUNK_BYTES < self._used:
            self._add_chunk()
        for target in self._views(span):
            target.copy_(values[done : done + len(target)], non_blocking=values.device == self._device)
            done += len(target)
        # Neighbours become one piece, since each write takes the GIL from the training thread several times.
        last_offset, last = pieces[-1] if pieces else (0, b"")
        if isinstance(last, range) and (last_offset + len(last), last.stop) == (offset, span.start):
            pieces[-1] = last_offset, range(last.start, span.stop)
        else:
            pieces.append((offset, span))

    def put_pickle(self, value: Any, path: Path) -> None:
        """Takes the file that `save_pickle` would write. torch lays it out, and leaves gaps for the tensors."""
        layout: Any = _FileWithGaps()
        with without_crcs(), torch.serialization.skip_data():
            torch.save(value, layout)
        storages = storages_in(value)
        if list(map(len, storages)) != list(layout.gaps.values()):
            raise ValueError(f"{path.name} would hold an object that gives other tensors each time it is pickled")
        self._files[path] += layout.pieces
        for offset, storage in zip(layout.gaps, storages, strict=True):
            self.put(path, offset, torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))

    def write(self, description: str, is_abandoned: Event) -> dict[Path, FileRecord]:
        """Writes the files, and returns their checksums. It needs neither the GPU nor another rank."""
        records: dict[Path, FileRecord] = {}
        total = sum(len(piece) for pieces in self._files.values() for _, piece in pieces)
        with showing_progress(description, total) as advance:
            for path in self._files:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    writer = RecordingWriter(file, advance)
                    for piece in self._contents(path):
                        if is_abandoned.is_set():
                            path.unlink()  # which spares its sync
                            return records
                        writer.write(piece)
                    records[path] = writer.record()
        return records

    def _clear(self) -> None:
        self._files.clear()
        self._used = 0

    def _shrink(self) -> None:
        """Gives the buffers that are not in use back to the system."""
        if len(self._chunks) > (needed := ceil(self._used / CHUNK_BYTES)):
            del self._chunks[needed:]
            if self._device.type == "cuda":
                _upstream.empty_host_cache()

    def _contents(self, path: Path) -> Iterator[bytes | memoryview]:
        for _, piece in sorted(self._files[path], key=itemgetter(0)):
            if isinstance(piece, bytes):
                yield piece
            else:
                yield from (view.numpy().data for view in self._views(piece))

    def _views(self, span: range) -> Iterator[Tensor]:
        """Yields the parts of the chunks that a span of the buffers covers."""
        for index in range(span.start // CHUNK_BYTES, ceil(span.stop / CHUNK_BYTES)):
            first = index * CHUNK_BYTES
            yield self._chunks[index][max(0, span.start - first) : span.stop - first]

    def _add_chunk(self) -> None:
        is_pinned = self._device.type == "cuda"
        self._chunks.append(torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned))


class _FileWithGaps:
    """Notes what `torch.save` writes, and what it skips."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, bytes]] = []  # with their offsets
        self.gaps: dict[int, int] = {}  # the size at each offset
        self._offset = 0

    def write(self, data: memoryview) -> None:
        self.pieces.append((self._offset, bytes(data)))
        self._offset += len(data)

    def seek(self, size: int, whence: int) -> None:
        self.gaps[self._offset] = size
        self._offset += size

    def flush(self) -> None:
        """Does nothing, since nothing is buffered."""
