"""The checksum that is taken while a shard is written."""

import torch
import xxhash

from hf_autotp.durable import FileRecord, save_pickle


def test_it_is_that_of_the_file_also_over_several_chunks(tmp_path):
    value, path = {"large": torch.rand(20_000_000), "empty": torch.empty(0), "step": 3}, tmp_path / "shard.pt"
    record = save_pickle(value, path)

    content = path.read_bytes()
    assert record == FileRecord.of(path) == FileRecord(size=len(content), xxh3_128=xxhash.xxh3_128_hexdigest(content))
    torch.testing.assert_close(torch.load(path), value, rtol=0, atol=0)
    assert torch.serialization.get_crc32_options()  # the user's own saves keep theirs
