"""Predicts the memory and speed of each layout of a job, from a model's plan alone."""
