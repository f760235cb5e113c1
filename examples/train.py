"""The shortest complete script. It teaches a small model Python's docstrings, and runs on two GPUs or on CPU.

torchrun --nproc_per_node 2 examples/train.py
python examples/generate.py out/train
"""

import torch
from python_docs import described_functions
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from hf_autotp import Trainer, TrainingArguments  # in place of transformers' own

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

args = TrainingArguments("out/train", autotp_size=2, autotp_keep_global_batch=True, max_steps=8, logging_steps=2)
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
rows = [tokenizer(f"{name}: {text}") for name, text in described_functions().items()]
trainer = Trainer(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()  # plain safetensors, for from_pretrained
