"""The package's logger, `logging.getLogger("hf_autotp")`."""

import logging
import sys


class _StandardOutput(logging.Handler):
    """Writes to `sys.stdout` as it is at the time, which a script may have redirected since the import."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stdout, flush=True)


logger = logging.getLogger("hf_autotp")
logger.addHandler(_StandardOutput())
logger.propagate = False  # or a handler on the root logger would show each message a second time
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
