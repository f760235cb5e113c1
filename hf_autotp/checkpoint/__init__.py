"""Checkpoints: written whole or not at all, checked before use, and read on any layout."""
