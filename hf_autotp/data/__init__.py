"""Gives each replica its part of the batches, and each rank of a replica the same ones."""
