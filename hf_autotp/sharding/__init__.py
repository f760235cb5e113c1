"""Decides what is sharded and how. Nothing here needs a process group or real weights."""
