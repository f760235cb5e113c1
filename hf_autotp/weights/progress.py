"""Hides those of transformers' progress bars that would mislead."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils.logging import set_tqdm_hook


@contextmanager
def without_progress_bars(description: str) -> Iterator[None]:
    def hook(make_bar: Any, args: Any, options: dict[str, Any]) -> Any:
        if options.get("desc") == description:
            options = options | {"disable": True}
        return make_bar(*args, **options) if earlier is None else earlier(make_bar, args, options)

    earlier = set_tqdm_hook(hook)
    try:
        yield
    finally:
        set_tqdm_hook(earlier)
