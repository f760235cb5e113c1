"""Loads full weights into shards, and saves shards as full weights."""

DEFAULT_SHARD_SIZE = "50GB"  # that of save_pretrained
