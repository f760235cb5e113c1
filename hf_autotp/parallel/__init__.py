"""Carries out a plan: the split layers, and the collectives that make them compute what the whole model does."""
