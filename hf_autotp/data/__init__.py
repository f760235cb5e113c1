"""Gives each replica its share of the batches, and each rank of a replica the same ones."""
