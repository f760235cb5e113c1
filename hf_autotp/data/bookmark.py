"""A place in the training data, with what it takes to go on from there exactly."""

from dataclasses import dataclass, field

from hf_autotp.parallel.random import States


@dataclass
class Bookmark:
    epoch: int = 0
    batches: int = 0  # that each replica has been given in this epoch
    # Samplers, datasets and collators draw from the global generators. Only a rank that loads batches has these.
    at_epoch_start: States = field(default_factory=list)
    at_last_fetch: States = field(default_factory=list)

    def advance(self, ends_epoch: bool) -> None:
        self.epoch, self.batches = (self.epoch + 1, 0) if ends_epoch else (self.epoch, self.batches + 1)
