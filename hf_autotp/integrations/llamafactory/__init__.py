"""The LLaMA-Factory launcher: `torchrun --nproc_per_node 8 -m hf_autotp.integrations.llamafactory train.yaml`."""
