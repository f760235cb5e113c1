"""Fused GPU kernels. Each has a plain form, which runs where there is no GPU or no Triton."""
