"""Carries out a plan: the sharded layers, and the collectives that make them compute what the full model does."""
