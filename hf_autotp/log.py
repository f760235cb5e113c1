"""The package's logger, `logging.getLogger("hf_autotp")`."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import transformers


class _StandardOutput(logging.Handler):
    """Writes to `sys.stdout` as it is at the time, which a script may have redirected since the import."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stdout, flush=True)


logger = logging.getLogger("hf_autotp")
logger.addHandler(_StandardOutput())
logger.propagate = False  # or a handler on the root logger would show each message a second time
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@contextmanager
def quietly() -> Iterator[None]:
    """Holds back the libraries' messages, of which a user could make nothing while we try a stand-in."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
