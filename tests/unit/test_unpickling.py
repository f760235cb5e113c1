import pytest
import torch
from transformers import BitsAndBytesConfig, DefaultDataCollator, TrainerControl, TrainerState
from transformers.trainer_utils import IntervalStrategy, TrainOutput

from hf_autotp import RefusalError
from hf_autotp.checkpoint.unpickling import load_shard


def test_a_librarys_plain_records_open(tmp_path):
    state = {"records": [TrainerControl(should_save=True), TrainOutput(1, 0.5, {}), IntervalStrategy.STEPS]}
    torch.save(state, tmp_path / "shard.pt")
    assert load_shard(tmp_path / "shard.pt") == state


@pytest.mark.parametrize("kind", [BitsAndBytesConfig, DefaultDataCollator, TrainerState])
def test_a_librarys_dataclass_that_runs_code_opens_only_when_trusted(kind, tmp_path):
    torch.save({"record": kind()}, tmp_path / "shard.pt")
    with pytest.raises(RefusalError, match=rf"add_safe_globals\(\[{kind.__name__}\]\)"):
        load_shard(tmp_path / "shard.pt")
    with torch.serialization.safe_globals([kind]):
        assert isinstance(load_shard(tmp_path / "shard.pt")["record"], kind)
