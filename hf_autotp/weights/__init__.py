"""Between shards and whole weights."""
