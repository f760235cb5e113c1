"""Writes checkpoints atomically, checks them before use, and reads them on any layout."""
