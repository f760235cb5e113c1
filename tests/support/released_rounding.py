"""Runs `released_jobs.py` on today's code, with autograd accumulating the gradients as it did in the last release.

A matmul that adds to a gradient rounds otherwise on some CPUs.
"""

import runpy
from unittest.mock import patch

from hf_autotp.parallel.matmul.backlog import Backlog

if __name__ == "__main__":
    with patch.object(Backlog, "takes", return_value=False):
        runpy.run_module("released_jobs", run_name="__main__")
