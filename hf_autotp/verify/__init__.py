"""Builds a tiny copy of a model, and compares its sharded form with the full one in a dry run."""
