"""Brings each rank's part of a model under DeepSpeed's engine, and spares that engine work."""
