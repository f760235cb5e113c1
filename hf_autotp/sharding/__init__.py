"""What is split and how. Nothing here needs a process group or real weights."""
