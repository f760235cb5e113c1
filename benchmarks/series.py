"""Measures runs one after another, and keeps their figures in a file."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from real_ranks import measure_on
from standby import Figures, Standby
from works import Run


class Series:
    def __init__(self, runs: Iterable[Run], file: Path, gpus: Sequence[int] | None = None) -> None:
        """Prepares runs on real ranks with these `gpus`, or else as one rank with a modelled wire."""
        self._waiting = {run: Standby("one_rank", run.setup.library) for run in dict.fromkeys(runs) if gpus is None}
        self._file, self._gpus = file, gpus
        self.results: dict[Run, Figures | str] = {}
        file.parent.mkdir(parents=True, exist_ok=True)
        for process in self._waiting.values():
            process.wait_for_imports()  # or they would slow the first run

    def measure(self, run: Run) -> Figures | str:
        """Returns a run's figures. One that two works share is measured once."""
        if run not in self.results:
            self.results[run] = (
                self._waiting.pop(run).measure(run) if self._gpus is None else measure_on(self._gpus, run)
            )
            records = (json.dumps({**asdict(each), "result": result}) for each, result in dict(self.results).items())
            self._file.write_text("\n".join(records) + "\n")
        return self.results[run]
