"""One reader for DeepSpeed configs, so that transformers, accelerate and DeepSpeed all see the same values."""
