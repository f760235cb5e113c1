"""The front for hand-written training loops."""
