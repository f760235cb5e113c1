"""Between shards and whole weights."""

DEFAULT_SHARD_SIZE = "50GB"  # that of save_pretrained
