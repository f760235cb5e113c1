"""Trains a miniature of a model on CPU ranks and in one process, and compares the two."""
