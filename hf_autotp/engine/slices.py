"""Works through many tensors as one flat one, a slice at a time, so that no full copy of them is ever made."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from hf_autotp import _upstream

SLICE_ELEMENTS = 2**26  # 256 MiB in fp32


def slices_of(elements: int) -> list[slice]:
    return [slice(start, start + SLICE_ELEMENTS) for start in range(0, elements, SLICE_ELEMENTS)]


def in_slices(tensors: Iterable[Tensor], elements: int = SLICE_ELEMENTS) -> Iterator[list[Tensor]]:
    """Yields flat pieces of `tensors`, in order. Each list but the last has `elements` in all."""
    pieces: list[Tensor] = []
    room = elements
    for tensor in tensors:
        rest = tensor.reshape(-1)
        while rest.numel() >= room:
            yield [*pieces, rest[:room]]
            pieces, rest, room = [], rest[room:], elements
        if rest.numel():
            pieces.append(rest)
            room -= rest.numel()
    if pieces:
        yield pieces


def unpack(flat: Tensor, pieces: list[Tensor]) -> None:
    """Copies a slice back into the pieces that it was joined from."""
    _upstream.foreach_copy(pieces, flat.split_with_sizes([piece.numel() for piece in pieces]))
